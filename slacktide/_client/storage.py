"""Asks the server what users keep on it, and has it delete a job."""

from slacktide._rpc.connection import Connection
from slacktide._rpc.specs import JOB_STATES_BY_NUMBER
from slacktide.api.v1 import files_pb2 as pb
from slacktide.api.v1.files_pb2_grpc import FilesStub
from slacktide.results import JobStorage, Storage


def fetch_storage(connection: Connection) -> list[Storage]:
    reply = connection.call(FilesStub, lambda files: files.GetStorage, pb.GetStorageRequest())
    return [
        Storage(
            user=held.user,
            bytes=held.bytes,
            quota_bytes=reply.quota_bytes,
            largest_jobs=tuple(map(_job, held.largest_jobs)),
        )
        for held in reply.users
    ]


def delete_job(connection: Connection, job: int) -> None:
    request = pb.DeleteJobRequest(job=job)
    connection.call(FilesStub, lambda files: files.DeleteJob, request, repeatable=False)


def _job(job: pb.JobStorage) -> JobStorage:
    state = JOB_STATES_BY_NUMBER[job.state]
    return JobStorage(id=job.id, name=job.name, state=state, bytes=job.bytes)
