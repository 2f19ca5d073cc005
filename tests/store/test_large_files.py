"""Files of more than a few MiB live in the store, and whatever kept them before still does."""

import contextlib
import hashlib
import os
import random
import shutil
import socket

import grpc
import pytest

from slacktide._formats.blobs import FRAME_BYTES, Sealer, StoreFailed
from slacktide._formats.bundles import CHUNK_BYTES, PART_BYTES, SMALL_BUNDLE_BYTES
from slacktide._rpc import store_line
from slacktide._rpc.store_line import StoreLine
from slacktide.api.v1 import files_pb2 as pb
from slacktide.api.v1 import spec_pb2
from slacktide.api.v1.files_pb2_grpc import FilesStub
from slacktide.api.v1.jobs_pb2 import SubmitRequest
from slacktide.api.v1.jobs_pb2_grpc import JobsStub
from slacktide.api.v1.store_pb2 import BeginPartRequest, EndPartRequest
from slacktide.api.v1.store_pb2_grpc import TransfersStub
from slacktide.errors import Refused
from tests.e2e.test_files_access import code_of, token_of
from tests.harness import LiveCluster, eventually
from tests.nodeagent.probes import finished, task_of

DATA = random.Random(1).randbytes(SMALL_BUNDLE_BYTES + 1)
IN_JOURNAL = "SELECT count(*) FROM bundle_chunks"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with contextlib.closing(LiveCluster(tmp_path_factory.mktemp("large"))) as live:
        yield live.start(n1=1)


def parts(folder):
    return set(folder.glob("**/part-*"))


def round_trip(cluster, data, **options):
    (source := cluster.folder / "sent").write_bytes(data)
    return cluster.client.submit(["mv", "sent", "result"], file=source, collect="result", **options)


def result_of(job, folder):
    assert job.wait().state == "succeeded"
    job.download(folder, overwrite=True)
    return (folder / "result").read_bytes()


def begin(files, size):
    entry = pb.FileEntry(path="a", bytes=size, sha256=os.urandom(32))
    return files.BeginUpload(pb.BeginUploadRequest(entries=[entry])).bundle


def test_large_files_are_sealed_in_the_store_count_for_the_quota_and_go_with_their_job(
    lab, tmp_path
):
    data, before = random.Random(2).randbytes(PART_BYTES + 1), parts(lab.home)
    [held_before] = lab.client.storage()
    job = round_trip(lab, data)
    assert result_of(job, tmp_path) == data

    new = parts(lab.home) - before
    assert len(new) == 4
    assert not any(data[:64] in part.read_bytes() for part in new)
    assert lab.journal_says(IN_JOURNAL) == 0
    assert lab.client.storage()[0].bytes > held_before.bytes + 2 * len(data)
    job.delete()
    eventually(lambda: not parts(lab.home) & new)


def test_a_lost_part_is_reported_and_the_same_files_can_be_sent_again(lab, tmp_path):
    before = parts(lab.home)
    (job := round_trip(lab, DATA)).wait()
    for part in parts(lab.home) - before:
        part.unlink()

    with pytest.raises(Refused, match="no longer in the store"):
        job.download(tmp_path / "back")
    assert not list((tmp_path / "back").iterdir())
    refusal = lab.cli("backup", tmp_path / "backup", status=1).stderr
    assert f"was written, but large files of 1 job, such as job {job.id}," in refusal
    lab.server.kill()
    lab.server.wait()
    lab.start_server()
    eventually(lambda: "missing from the store" in lab.log("server"))
    assert result_of(round_trip(lab, DATA), tmp_path) == DATA


def test_files_with_a_damaged_part_can_be_sent_again(lab, tmp_path):
    before, data = parts(lab.home), DATA[::-1]
    job = round_trip(lab, data, hold=True)
    [part] = parts(lab.home) - before
    part.write_bytes(part.read_bytes()[:-16] + bytes(16))
    job.release()
    assert (finished(job).state, task_of(job).reason) == ("failed", "input_failed")
    assert result_of(round_trip(lab, data), tmp_path) == data


def test_a_part_that_is_damaged_on_its_way_or_never_written_is_not_recorded(lab):
    with lab.channel() as channel:
        bundle, transfers = begin(FilesStub(channel), len(DATA)), TransfersStub(channel)
        before = parts(lab.home)
        leave = BeginPartRequest(bundle=bundle, bytes=CHUNK_BYTES)
        transfers.BeginPart(leave)
        part = transfers.BeginPart(leave)
        assert [path.name for path in parts(lab.home) - before] == [part.key]

        line = StoreLine("127.0.0.1", part.port, part.ticket, sync=True)
        with contextlib.closing(line):
            Sealer(bytes(32), line.write).write(DATA[:FRAME_BYTES])
            with pytest.raises(StoreFailed, match="damaged"):
                line.expect_ok()
        assert (
            code_of(transfers.EndPart, EndPartRequest(bundle=bundle, key=part.key)) == "NOT_FOUND"
        )
        eventually(lambda: not parts(lab.home) - before)


def test_nobody_writes_or_reads_a_part_of_anothers_files(lab):
    round_trip(lab, DATA, hold=True)
    sent = lab.journal_says("SELECT max(bundle) FROM bundle_uses")
    with lab.channel() as channel:
        leave = BeginPartRequest(bundle=begin(FilesStub(channel), len(DATA)), bytes=CHUNK_BYTES)
    with lab.login("other") as other:
        fetch = pb.DownloadRequest(job=other.submit(["true"], hold=True).id, bundles=[sent])
    token = token_of(lab.folder / "other/client.json")
    with lab.channel(token) as channel:
        transfers, end = TransfersStub(channel), EndPartRequest(bundle=leave.bundle)
        assert code_of(transfers.BeginPart, leave) == "PERMISSION_DENIED"
        assert code_of(transfers.EndPart, end) == "PERMISSION_DENIED"
        assert code_of(transfers.Fetch, fetch) == "PERMISSION_DENIED"


def test_a_client_of_the_public_calls_alone_sends_and_gets_large_files(lab):
    entry = pb.FileEntry(path="a", bytes=len(DATA), sha256=hashlib.sha256(DATA).digest())
    with lab.channel() as channel:
        files = FilesStub(channel)
        bundle = files.BeginUpload(pb.BeginUploadRequest(entries=[entry])).bundle
        for at in sorted(2 * [*range(0, len(DATA), CHUNK_BYTES)]):
            files.Upload(pb.UploadRequest(bundle=bundle, offset=at, data=DATA[at:][:CHUNK_BYTES]))
        stage = spec_pb2.StageSpec(command=["true"], bundle=bundle, collect=["a"], millicores=1000)
        submit = SubmitRequest(spec=spec_pb2.JobSpec(stages=[stage]))
        job = JobsStub(channel).Submit(submit).job
        assert finished(lab.client.job(job)).state == "succeeded"
        [result] = files.ListBundles(pb.ListBundlesRequest(job=job)).bundles
        got, request = b"", pb.DownloadRequest(job=job, bundles=[result.id])
        while data := files.Download(request).data:
            assert len(data) < 2**20
            request.offset = len(got := got + data)
    assert got == DATA


def test_a_port_that_accepts_and_stays_silent_is_soon_given_up(monkeypatch):
    monkeypatch.setattr(store_line, "_HASTY_SECONDS", (10, 0.01))
    monkeypatch.setattr(store_line, "_SILENCE_SECONDS", None)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(StoreFailed):
        StoreLine(*silent.getsockname(), "ticket", sync=True, hasty=True)


def test_the_main_port_alone_will_do_and_a_task_waits_for_a_store_that_is_out_of_order(cluster):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        store, port = cluster.folder / "store", closed.getsockname()[1]
        config = f"store_listen = '127.0.0.2:{port}'\ncheckpoint_store = 'file://{store}'"
        cluster.start(config, n1=1)
        assert result_of(round_trip(cluster, DATA), cluster.folder) == DATA
        assert parts(store)
        assert cluster.journal_says(IN_JOURNAL) == 0

        (other := cluster.folder / "other").write_bytes(DATA)
        reader = cluster.client.submit(["true"], file=other, hold=True)
        store.rename(cluster.folder / "away")
        store.touch()
        job = cluster.client.submit(["cp", str(cluster.folder / "sent"), "result"], collect="*")
        eventually(lambda: task_of(job).reason == "storage")
        reader.release()
        eventually(lambda: "cannot be read" in cluster.log("server"))
        store.unlink()
        (cluster.folder / "away").rename(store)
        for each in (job, reader):
            assert (finished(each).state, task_of(each).attempts) == ("succeeded", 1)


@pytest.mark.parametrize("move", [False, True])
def test_a_restored_or_moved_journal_has_its_large_files(cluster, move, tmp_path):
    cluster.start(n1=1)
    (job := round_trip(cluster, DATA)).wait()
    if not move:
        cluster.cli("backup", tmp_path / "backup")
    cluster.server.kill()
    cluster.server.wait()
    old = (cluster.home / "state").rename(tmp_path / "old")

    cluster.cli(
        "restore", *(["--move", old / "journal.sqlite3"] if move else [tmp_path / "backup"])
    )
    cluster.start_server()

    assert result_of(job, tmp_path) == DATA
    assert (len(parts(cluster.home)), cluster.journal_says(IN_JOURNAL)) == (2, 0)


def test_servers_that_share_no_store_keep_them_in_postgresql(cluster, postgres, tmp_path):
    cluster.start(n1=1)
    (old := round_trip(cluster, DATA)).wait()
    cluster.server.kill()
    cluster.server.wait()
    cluster.config.write_text(f"journal = '{postgres.new_database()}'")
    journal = cluster.home / "state/journal.sqlite3"
    cluster.cli("restore", "--move", journal, "--config", cluster.config)
    shutil.rmtree(cluster.home / "state/store")
    cluster.start_server()

    assert result_of(old, tmp_path) == DATA
    assert result_of(round_trip(cluster, DATA[::-1]), tmp_path) == DATA[::-1]
    assert not parts(cluster.home)
    with cluster.channel() as channel, pytest.raises(grpc.RpcError, match="checkpoint_store"):
        begin(FilesStub(channel), 256 * 2**20 + 1)
