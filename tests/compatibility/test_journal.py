"""A real server opens the journal of each release, and finishes the work in it."""

import contextlib
import dataclasses
import json
import sqlite3
import urllib.parse
import urllib.request

import pytest

from slacktide import Client, __version__
from slacktide._host.home import CLIENT_FILE, load_credentials, save_credentials
from slacktide.api.v1 import access_pb2, access_pb2_grpc, cluster_pb2, cluster_pb2_grpc
from slacktide.errors import AccessDenied
from slacktide_rm.journal import Journal, Reader
from slacktide_rm.journal.copying import back_up
from slacktide_rm.journal.schema import VERSION, tables
from tests.compatibility import areas, describe, record
from tests.compatibility.make_journal import CONFIG, FOLDER, answers
from tests.harness import LiveCluster

RELEASES = sorted(path.stem for path in FOLDER.glob("*.sql"))


def written(path, release):
    with contextlib.closing(sqlite3.connect(path)) as journal:
        journal.executescript((FOLDER / f"{release}.sql").read_text())
    return path


def contents(path):
    with Reader(path) as reader, reader.one_moment():
        version = reader.database.version()
        return version, {name: list(reader.database.rows_of(name)) for name in tables(version)}


def opened(cluster, release):
    (cluster.home / "state").mkdir(parents=True)
    written(cluster.home / "state/journal.sqlite3", release)
    return cluster.start(CONFIG)


def client_of(cluster, user):
    (home := cluster.folder / user).mkdir(exist_ok=True)
    credentials = load_credentials(cluster.home / CLIENT_FILE)
    save_credentials(home / CLIENT_FILE, dataclasses.replace(credentials, token=user))
    return Client(home=home)


def output(job, **selection):
    return b"".join(chunk.stdout + chunk.stderr for chunk in job.logs(**selection)).decode()


def differences(then, now, path=""):
    """Keys may have been added, sentences reworded, and a live task's clock goes on."""
    if isinstance(then, dict):
        live = then.get("state") in ("running", "suspended")
        for key in then.keys() - {"detail", *["run_seconds", "suspended_seconds"] * live}:
            yield from differences(then[key], now.get(key, "missing"), f"{path}.{key}")
    elif isinstance(then, list) and len(then) == len(now):
        for place, pair in enumerate(zip(then, now, strict=True)):
            yield from differences(*pair, f"{path}[{place}]")
    elif now != (pytest.approx(then, rel=1e-12) if isinstance(then, float) else then):
        yield f"{path} was {then!r}, and is {now!r}"


@pytest.fixture(scope="module", params=RELEASES)
def reopened(request, tmp_path_factory):
    """With no node, so that it stays as it was."""
    with contextlib.closing(LiveCluster(tmp_path_factory.mktemp("journal"))) as cluster:
        cluster.told = json.loads((FOLDER / f"{request.param}.json").read_text())
        yield opened(cluster, request.param)


def test_this_version_has_recorded_its_journal():
    assert __version__ in RELEASES, "run python -m tests.compatibility.make_journal"


@pytest.mark.parametrize("release", RELEASES)
def test_a_migration_and_a_backup_before_it_keep_every_row(tmp_path, release):
    _, before = contents(live := written(tmp_path / "live", release))
    back_up(live, tmp_path / "backup")
    with contextlib.closing(Journal(live)) as journal:
        journal.begin_epoch()
    for version, after in map(contents, (live, tmp_path / "backup")):
        assert version == VERSION
        assert [name for name in before if after[name] != before[name]] == ["cluster"]


def test_jobs_tasks_files_nodes_and_usage_are_as_they_were(reopened):
    assert list(differences(reopened.told, answers(reopened.client))) == []


def test_tokens_and_invites_keep_their_rights(reopened):
    failed = reopened.told["jobs"]["failed"]["status"]["id"]
    with client_of(reopened, "bo") as bo, client_of(reopened, "ana") as ana:
        assert output(bo.job(failed)) == "trouble\n"
        with pytest.raises(AccessDenied):
            output(ana.job(failed))
    with reopened.channel("guest") as channel:
        login = access_pb2_grpc.AccessStub(channel).Login(access_pb2.LoginRequest())
    assert (login.name, login.role) == ("guest", access_pb2.ROLE_VIEWER)


@pytest.mark.parametrize("command", areas.CLUSTER_DOCUMENTS)
def test_a_command_prints_the_keys_that_are_recorded(reopened, command):
    ids = {name: job["status"]["id"] for name, job in reopened.told["jobs"].items()}
    subjects = {
        "status": [ids["array"]],
        "why": [ids["suspended"]],
        "why --node": ["n1"],
        "download": [ids["collected"], "--list"],
        "usage": ["--since", "2000-01-01"],
    }
    document = reopened.json(*command.split(), *subjects.get(command, ()))
    printed = describe.printed_keys(f"{command} ", document)
    recorded = record.gathered(describe.document(f"{command} ", areas.CLUSTER_DOCUMENTS[command]))

    def within(key, outer):
        return key == outer or key.startswith(f"{outer}.")

    # An empty list shows none of its items' keys, and an object of counts or labels has any.
    empty = {key for key in printed if key.endswith("[]")}
    due = [key for key in recorded if not any(within(key, each) for each in empty)]
    assert "[]" not in {key.removeprefix(f"{command} ") for key in empty}
    assert [k for k in due if not any(within(p, k) for p in printed)] == []
    assert [p for p in printed - empty if not any(within(p, k) for k in recorded)] == []


def test_the_recorded_routes_answer(reopened):
    address = urllib.parse.urlsplit(reopened.cli("dashboard").stdout.strip()).netloc
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    bearer = {"Authorization": f"Bearer {load_credentials(reopened.home / CLIENT_FILE).token}"}
    for method, path in map(str.split, record.read("http")):
        request = urllib.request.Request(f"http://{address}{path}", headers=bearer, method=method)
        with opener.open(request, timeout=60) as reply:
            assert b"slacktide" in reply.read().lower()


@pytest.mark.parametrize("release", RELEASES)
def test_the_work_that_was_left_runs_to_its_end(cluster, release):
    opened(cluster, release)
    with cluster.channel() as channel:
        cluster_pb2_grpc.ClusterStub(channel).RemoveNode(cluster_pb2.RemoveNodeRequest(node="n1"))
    cluster.start_agent("n3", 4, "--label", "joined=later")
    jobs = {listed.name: cluster.client.job(listed.id) for listed in cluster.client.jobs()}
    with client_of(cluster, "ana") as ana:
        assert ana.submit(["true"], request_id="held").id == jobs["held"].id
        # Above the queue's limit, as her token allows.
        assert ana.submit(["true"], scratch=True, no_env=True, priority=4).id == len(jobs) + 1
    jobs["held"].release()
    assert jobs["failed"].retry().revived_jobs == (jobs["dependant"].id,)

    states = {name: job.wait(120).state for name, job in jobs.items()}
    assert states == dict.fromkeys(jobs, "succeeded") | {"cancelled": "cancelled"}
    assert [task.attempts for task in jobs["array"].tasks()] == [1, 2, 1, 1]
    assert [task.attempts for task in jobs["suspended"].tasks()] == [2]
    assert output(jobs["pipeline"], stage="join") == "liver:5\ngröße:\nsent along\n"
    assert output(jobs["after"]) == "hello world\n"
    jobs["collected"].download(cluster.folder / "back")
    assert (cluster.folder / "back/2.txt").read_text() == "2\n"
