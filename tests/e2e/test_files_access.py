"""Whose files are whose."""

import os
import pwd
import shutil
import tempfile
from pathlib import Path

import grpc
import pytest

import slacktide
from slacktide._host.home import load_credentials
from slacktide._rpc.invite import redeem
from slacktide.api.v1 import files_pb2 as pb
from slacktide.api.v1.files_pb2_grpc import FilesStub
from slacktide.errors import AccessDenied, InvalidInput
from tests.harness import MARK, LiveCluster, eventually
from tests.nodeagent.probes import finished, output

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
# A root agent needs a real account. Any other may itself be `nobody`, who is then the admin.
OWNER = "nobody" if os.geteuid() == 0 else "owner"


@pytest.fixture(scope="module")
def lab():
    """A node that joined by invite, in a folder that other accounts can reach."""
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o755)
    live = LiveCluster(folder)
    try:
        live.invite = live.start().cli("invite", "node").stdout.strip()
        live.start_agent("n1", 2, "--join", live.invite)
        for user in (OWNER, "other"):
            live.login(user).close()
        yield live
    finally:
        live.close()
        shutil.rmtree(folder)


@pytest.fixture
def nobody(lab):
    with slacktide.Client(home=lab.folder / OWNER) as client:
        yield client


def submit(lab, client, script, **options):
    return client.submit(["/bin/sh", "-ec", script], env={MARK: lab.env[MARK]}, **options)


def code_of(call, request):
    try:
        call(request)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def token_of(path):
    return load_credentials(path).token


def last_bundle(lab):
    return lab.journal_says("SELECT max(id) FROM bundles")


def test_only_the_owner_and_admins_get_a_jobs_files(lab, nobody, tmp_path):
    job = submit(lab, nobody, "echo private > result", collect="result")
    job.wait()
    bundle = last_bundle(lab)

    assert len(lab.client.job(job.id).download(tmp_path).files) == 1
    with slacktide.Client(home=lab.folder / "other") as other:
        with pytest.raises(AccessDenied):
            other.job(job.id).collected()
        own = other.submit(["true"], cores=999)
    with lab.channel(token_of(lab.folder / "other/client.json")) as channel:
        borrowed = pb.DownloadRequest(job=own.id, bundles=[bundle])
        assert code_of(FilesStub(channel).Download, borrowed) == "PERMISSION_DENIED"


def test_an_admins_reads_are_logged_once_wherever_they_begin(lab, nobody):
    job = submit(lab, nobody, "echo private > result", collect="result")
    job.wait()
    with lab.channel() as channel:
        files = FilesStub(channel)
        for _ in range(5):
            files.ListBundles(pb.ListBundlesRequest(job=job.id, page_token="0:0"))
            files.Download(pb.DownloadRequest(job=job.id, bundles=[last_bundle(lab)], offset=1))
    lines = [line for line in lab.log("server").splitlines() if f" job={job.id} " in line]
    for action in ("list its files", "download its files"):
        # A new minute may begin meanwhile.
        assert sum(action in line for line in lines) in (1, 2)


def test_a_job_cannot_use_another_users_upload_or_an_unfinished_one(lab, nobody):
    submit(lab, nobody, "true", file=__file__).wait()
    foreign = last_bundle(lab)
    with lab.channel() as channel:
        entry = pb.FileEntry(path="a", bytes=1, sha256=bytes(32))
        unfinished = FilesStub(channel).BeginUpload(pb.BeginUploadRequest(entries=[entry])).bundle
        chunk = pb.UploadRequest(bundle=foreign, data=b"x")
        assert code_of(FilesStub(channel).Upload, chunk) == "PERMISSION_DENIED"

    for bundle in (foreign, unfinished):
        stage = slacktide.StageSpec(command=["true"], bundle=bundle)
        with pytest.raises(InvalidInput, match="not a finished upload"):
            lab.client.submit(slacktide.JobSpec(stages=[stage]))


@pytest.mark.parametrize("path", ["../a", "/a", "a/../../b", "a//b", "", "a\0"])
def test_the_server_takes_no_path_that_leaves_its_folder(lab, path):
    request = pb.BeginUploadRequest(entries=[pb.FileEntry(path=path, sha256=bytes(32))])
    with lab.channel() as channel:
        assert code_of(FilesStub(channel).BeginUpload, request) == "INVALID_ARGUMENT"


def test_a_node_reaches_only_the_files_of_attempts_that_it_holds(lab, nobody):
    submit(lab, nobody, "echo private > result", collect="result").wait()
    unrelated = last_bundle(lab)
    job = submit(lab, nobody, "sleep 600", file=lab.folder / "n1.cores", collect="x")
    eventually(lambda: "running" in job.status().counts)
    held = pb.HeldAttempt(
        incarnation=lab.journal_says("SELECT incarnation FROM cluster"),
        attempt=lab.journal_says("SELECT next_attempt - 1 FROM cluster"),
    )
    own = last_bundle(lab)

    def answers(token):
        with lab.channel(token) as channel:
            files = FilesStub(channel)
            return [
                code_of(files.ListBundles, pb.ListBundlesRequest(held=held)) == "OK",
                code_of(files.Download, pb.DownloadRequest(held=held, bundles=[own])) == "OK",
                code_of(files.BeginUpload, pb.BeginUploadRequest(held=held)) == "OK",
                code_of(files.Download, pb.DownloadRequest(held=held, bundles=[unrelated])) == "OK",
                code_of(files.ListBundles, pb.ListBundlesRequest(job=job.id)) == "OK",
            ]

    holder = token_of(lab.folder / "n1/agent-state/credentials.json")
    assert answers(holder) == [True, True, True, False, False]
    assert not any(answers(redeem(lab.invite, node="n2").token))
    job.cancel()
    job.wait()
    assert not any(answers(holder))


@needs_root
def test_files_are_written_as_the_tasks_account(lab, nobody, tmp_path):
    (tmp_path / "d").mkdir()
    (tmp_path / "d/f").touch()
    job = submit(lab, nobody, "stat -c %U d d/f", file=tmp_path / "d")
    job.wait()
    assert output(job).split() == ["nobody", "nobody"]


@needs_root
def test_files_are_read_as_the_tasks_account(lab, nobody):
    job = submit(lab, nobody, "echo x > locked; chmod 0 locked", collect="locked")
    task = finished(job)
    assert "'locked': Permission denied" in task.detail
    kept = os.stat(task.detail.rpartition(" ")[2])
    assert (kept.st_uid, kept.st_mode & 0o777) == (pwd.getpwnam("nobody").pw_uid, 0o700)


@needs_root
def test_a_hard_link_to_anothers_file_and_a_device_are_left_out(lab, nobody):
    job = submit(lab, nobody, "pwd; touch mine; until [ -e go ]; do sleep .02; done", collect="*")
    scratch = Path(eventually(lambda: output(job)).strip())
    (lab.folder / "roots").write_text("root's own")
    os.link(lab.folder / "roots", scratch / "link")
    os.mknod(scratch / "null", 0o020666, os.stat("/dev/null").st_rdev)
    (scratch / "go").touch()

    assert finished(job).state == "succeeded"
    assert [file.path for file in job.collected().files] == ["go", "mine"]
