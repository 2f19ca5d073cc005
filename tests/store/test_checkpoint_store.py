"""A node's client of the store against a real server: rights, room, and what is left behind."""

import asyncio
import os
import random
import shutil
import signal
import socket
import time
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from slacktide._host.blob_folder import BlobFolder
from slacktide._host.home import NODE_FILE, load_credentials
from slacktide_nodeagent.store import transport
from slacktide_nodeagent.store.client import BlobLost, Folder, StoreClient, StoreFailed
from slacktide_nodeagent.store.folders import Packer, unpack
from slacktide_rm.store.keys import BlobKind, Key, sign
from slacktide_rm.store.port import StorePort
from tests.harness import eventually, words_of

DATA = random.Random(1).randbytes(3_000_000)


@pytest.fixture
def image(tmp_path):
    (folder := tmp_path / "image").mkdir()
    (folder / "pages").write_bytes(DATA)
    return {"image": Folder(str(folder), is_image=True)}


def client_of(cluster, credentials_file=None):
    async def credentials():
        return load_credentials(credentials_file or cluster.home / NODE_FILE)

    incarnation = cluster.journal_says("SELECT incarnation FROM cluster")
    return StoreClient(SimpleNamespace(credentials=credentials), lambda: incarnation)


def running(cluster):
    """A job that runs, and its attempt."""
    job = cluster.submit(["sleep", "600"])
    eventually(lambda: job.status().state == "running")
    return job, cluster.journal_says("SELECT next_attempt FROM cluster") - 1


def blobs(folder):
    return sorted(path.name for path in folder.glob("*/checkpoint-*"))


def helpers():
    children = psutil.Process().children()
    return [p for p in children if "folder_process" in "".join(words_of(p))]


def store_processes(cluster):
    return [p for p in psutil.Process(cluster.server.pid).children() if p.status() != "zombie"]


def test_a_checkpoint_needs_room_and_a_held_attempt_and_goes_when_that_ends(cluster, image):
    cluster.start("checkpoint_quota = '8M'", n1=1)
    (job, attempt), client = running(cluster), client_of(cluster)
    store = cluster.home / "state/store"
    blob = asyncio.run(client.put(attempt, image))
    assert blobs(store) == [blob.key]
    assert DATA[:64] not in next(store.glob("*/*")).read_bytes()
    with pytest.raises(StoreFailed, match=r"no room for 2\.9.*half of the `checkpoint_quota`"):
        asyncio.run(client.put(attempt, image))
    with pytest.raises(StoreFailed, match="not the checkpoint of attempt"):
        asyncio.run(client.get(attempt, blob.key, {}))

    invite = cluster.cli("invite", "node").stdout.strip()
    cluster.start_agent("n2", 1, "--join", invite)
    stranger = client_of(cluster, cluster.folder / "n2/agent-state/credentials.json")
    for caller, held in ((stranger, attempt), (client, attempt + 1)):
        with pytest.raises(StoreFailed, match="does not hold attempt"):
            asyncio.run(caller.put(held, {}))
    job.cancel()
    eventually(lambda: not blobs(store))


def test_a_put_starts_its_helper_early_and_reads_nothing_until_it_is_ready(cluster, tmp_path):
    cluster.start(n1=1)
    (_, attempt), client = running(cluster), client_of(cluster)
    folders = {"image": Folder(str(late := tmp_path / "late"), is_image=True)}

    async def fail():
        await asyncio.to_thread(eventually, helpers)
        raise LookupError

    async def fill():
        await asyncio.to_thread(eventually, lambda: helpers()[0].status() == "sleeping")
        late.mkdir()
        (late / "pages").write_bytes(DATA)

    with pytest.raises(LookupError):
        asyncio.run(client.put(attempt, folders, ready=fail))
    assert not helpers()
    blob = asyncio.run(client.put(attempt, folders, ready=fill))
    assert blob.size_bytes > len(DATA)
    assert blobs(cluster.home / "state/store") == [blob.key]


def test_a_put_outlasts_the_death_of_the_server_and_leaves_nothing_half_written(cluster, image):
    cluster.start(n1=1)
    (job, attempt), client = running(cluster), client_of(cluster)
    store = cluster.home / "state/store"
    first = asyncio.run(client.put(attempt, image))
    [process] = store_processes(cluster)
    process.send_signal(signal.SIGSTOP)

    async def stuck_put():
        putting = asyncio.create_task(client.put(attempt, image))
        # Until the node has heard where the blob goes, it cannot ask for it to be dropped.
        await asyncio.to_thread(eventually, lambda: any(p.net_connections() for p in helpers()))
        assert len(blobs(store)) == 2
        return putting

    async def abort_and_crash():
        (putting := await stuck_put()).cancel()
        await asyncio.wait([putting])
        assert not helpers()
        await asyncio.to_thread(eventually, lambda: blobs(store) == [first.key])
        putting = await stuck_put()
        cluster.server.kill()
        cluster.server.wait()
        process.kill()
        await asyncio.to_thread(cluster.start_server)
        return await putting

    second = asyncio.run(abort_and_crash())
    eventually(lambda: blobs(store) == [first.key, second.key])
    [process] = store_processes(cluster)
    job.cancel()
    cluster.server.kill()
    cluster.server.wait()
    eventually(lambda: not process.is_running() or process.status() == "zombie")
    cluster.start_server()
    eventually(lambda: not blobs(store))


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_node_writes_straight_to_a_shared_store(cluster, image, scheme):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cluster.start(
            f"checkpoint_store = '{scheme}{cluster.folder}/shared'\n"
            f"store_listen = '127.0.0.1:{taken.getsockname()[1]}'",
            n1=1,
        )
        blob = asyncio.run(client_of(cluster).put(running(cluster)[1], image, sync=True))
    [path] = cluster.folder.glob("shared/*/*")
    assert (path.name, path.stat().st_size) == blob


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to mount a small disk")
def test_the_store_leaves_room_on_its_disk_whatever_the_quota(cluster, image):
    (disk := cluster.folder / "disk").mkdir()
    mount = f'mount -t tmpfs -o size=1026M none {disk} && exec "$@"'
    cluster.launchers["server"] = ["unshare", "--mount", "sh", "-c", mount, "sh"]
    cluster.start(f"checkpoint_store = '{disk}'\ncheckpoint_quota = '1T'", n1=1)
    with pytest.raises(StoreFailed, match=r"no room .* must stay so"):
        asyncio.run(client_of(cluster).put(running(cluster)[1], image))


@pytest.fixture
def port(tmp_path, image):
    """The store's process alone, with an empty blob that is as large as the image."""
    folder, secret = BlobFolder(str(tmp_path / "store")), b"secret"
    order = {"folder": folder.location, "secret": secret.hex(), "spare_bytes": 0}
    order["parts"] = [str(tmp_path / "parts"), ""]
    port = StorePort(None, "127.0.0.1:1", tmp_path / "port", order)
    number, key = port.listen(), Key(BlobKind.CHECKPOINT, 1, 1, 1, Packer(image).size, "0" * 16)
    port.answer()
    folder.create(str(key))

    def route(verb, seconds=60, direct=""):
        ticket = sign(secret, verb, key, int(time.time()) + seconds)
        return transport.Route(str(key), key.size, "00" * 32, direct, "127.0.0.1", number, ticket)

    yield SimpleNamespace(route=route, file=tmp_path / "store" / str(key))
    port.close()


def put(route, image):
    with transport.writing(route, sync=False) as blob:
        Packer(image).pack(blob)


def get(route, folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    with transport.reading(route) as blob:
        unpack(blob, {"image": Folder(str(folder), is_image=True)})
    return (folder / "pages").read_bytes()


@pytest.mark.parametrize("direct", ["", "{}/store", "file://{}/store", "{}/not-mounted", "odd://x"])
def test_a_blob_comes_back_by_any_route_unless_it_is_damaged(port, image, tmp_path, direct):
    writing, reading = (port.route(verb, direct=direct.format(tmp_path)) for verb in ("put", "get"))
    with pytest.raises(BlobLost, match="has 0 bytes"):
        get(reading, tmp_path / "new")
    put(writing, image)
    assert get(reading, tmp_path / "new") == DATA
    with open(port.file, "r+b") as file:
        file.seek(-100, os.SEEK_END)
        file.write(b"damage")
    with pytest.raises(BlobLost, match="damaged"):
        get(reading, tmp_path / "new")
    port.file.unlink()
    with pytest.raises(BlobLost, match="no longer"):
        get(reading, tmp_path / "new")


def test_a_ticket_serves_for_one_write_and_only_as_it_was_given(port, image, tmp_path):
    good = port.route("put")
    with socket.create_connection((good.host, good.port)) as idle:
        idle.sendall(b"GET / HTTP/1.1")
        for route in (port.route("put", -1), replace(good, ticket=good.ticket.replace("1", "2"))):
            with pytest.raises(StoreFailed, match="does not know this ticket"):
                put(route, image)
        put(good, image)
    with pytest.raises(StoreFailed, match="written already"):
        put(good, image)
    assert get(port.route("get"), tmp_path / "new") == DATA
