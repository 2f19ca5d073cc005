"""The cache, the logs, and what the RM is told of them."""

import asyncio
import functools

import pytest

from slacktide_nodeagent.inputs.cache import Cache, Version
from slacktide_nodeagent.inputs.locality import LocalInputs
from slacktide_nodeagent.inputs.sources import file_name, scrubbed, shown
from slacktide_nodeagent.logs import Logs


def in_a_loop(test):
    """Deleting is left to the event loop's threads."""

    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(test(**fixtures))

    return run


def open_cache(folder, pins=None, limit=100):
    for name in ("files", "index"):
        (folder / name).mkdir(exist_ok=True)
    cache = Cache(folder / "files", folder / "index", limit, LocalInputs(lambda: None))
    cache.load(pins or {})
    return cache


def version(name, size=40, user="ann", stamp="1"):
    return Version(user, f"http://host/{name}", size, stamp)


def fetch(cache, attempt, wanted, release=True):
    assert cache.reserve(attempt, [wanted])
    [entry] = cache.pinned_by(attempt)
    if not entry.intact:
        entry.path.parent.mkdir(exist_ok=True)
        (entry.path.parent / "partial").write_bytes(bytes(wanted.size))
        cache.commit(entry, entry.path.parent / "partial")
    if release:
        cache.release(attempt)
    return entry


@in_a_loop
async def test_the_least_recently_used_entry_goes_first(tmp_path):
    cache = open_cache(tmp_path)
    a, b, _, c = (fetch(cache, n, version(name)) for n, name in enumerate("abac"))
    assert [entry.path.exists() for entry in (a, b, c)] == [True, False, True]


@in_a_loop
async def test_a_pinned_entry_is_never_evicted_and_a_refusal_evicts_nothing(tmp_path):
    cache = open_cache(tmp_path)
    pinned, idle = fetch(cache, 1, version("a"), release=False), fetch(cache, 2, version("b"))
    assert not cache.reserve(3, [version("c"), version("d")])
    assert (pinned.intact, idle.intact, cache.pinned_by(3)) == (True, True, [])
    cache.release(1)
    assert cache.reserve(3, [version("c"), version("d")])


@in_a_loop
async def test_users_and_versions_have_entries_of_their_own(tmp_path):
    cache = open_cache(tmp_path, limit=1000)
    old = fetch(cache, 1, version("a"), release=False)
    others = [fetch(cache, 2, version("a", stamp="2")), fetch(cache, 3, version("a", user="bob"))]
    assert len({entry.path for entry in (old, *others)}) == 3
    assert old.intact
    cache.release(1)
    assert not old.path.exists()


@in_a_loop
async def test_a_copy_that_a_task_changed_is_not_used_again(tmp_path):
    entry = fetch(open_cache(tmp_path), 1, version("a"))
    entry.path.chmod(0o600)
    entry.path.write_bytes(b"other")
    assert not entry.intact


@in_a_loop
async def test_a_restart_keeps_whole_entries_and_pins_and_drops_the_rest(tmp_path):
    cache = open_cache(tmp_path, limit=1000)
    pinned, idle = fetch(cache, 1, version("a")), fetch(cache, 2, version("b"))
    (tmp_path / "files" / "unfinished").mkdir()
    (tmp_path / "index" / "damaged").write_bytes(b'{"vers')
    assert open_cache(tmp_path).latest("ann", idle.version.source).intact
    open_cache(tmp_path, pins={1: [pinned.key]}, limit=50)
    assert (pinned.path.exists(), idle.path.exists()) == (True, False)
    assert not (tmp_path / "files" / "unfinished").exists()


def test_the_rm_hears_each_change_once_and_everything_on_a_new_stream():
    locality = LocalInputs(lambda: None)
    locality.set("/a", "", 1)
    locality.set("/b", "", 2)
    locality.set("/b", "", None)
    assert locality.take_news() == [(("/a", ""), 1)]
    assert not locality.has_news
    locality.start_afresh()
    assert locality.take_news() == [(("/a", ""), 1)]
    locality.set("/a", "", None)
    assert locality.take_news() == [(("/a", ""), None)]


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("/data/a%20b?.txt", "a%20b?.txt"),
        ("https://h/x/reads%201.fq.gz?sig=a/b#c", "reads 1.fq.gz"),
        ("https://h/..%2F..%2Fpasswd", "passwd"),
        ("https://h/a/%2E%2E", "input"),
        ("https://h/", "input"),
        ("https://me:secret@h", "h"),
        ("zip://inner/a.csv::https://h/all.zip", "a.csv"),
        ("https://h/" + "é" * 300 + ".gz", "é" * 126 + ".gz"),
    ],
)
def test_a_copy_keeps_its_name_and_stays_in_its_folder(source, name):
    assert file_name(source) == name


def test_a_urls_secrets_are_never_shown():
    url = "https://me:hunter%402@host/a.txt?sig=abcdef&x=1"
    assert shown(url) == "https://host/a.txt"
    message = f"{url} led to 'https://other/b?token=xyz' for hunter@2 with /a.txt?sig=abcdef"
    assert not [s for s in ("hunter", "abcdef", "xyz") if s in scrubbed(message, url)]


def test_a_password_with_a_slash_is_not_shown():
    url = "ftp://me:first/second@host/a.txt"
    assert shown(url) == "ftp://host/a.txt"
    assert scrubbed("bad port 'first' in /second@host", url) == "bad port '***' in /***@host"


@pytest.mark.parametrize("url", ["http://h:80/a@b", "http://[::1]/a@b", "zip://a::http://h/a@b"])
def test_an_at_sign_in_a_path_is_no_login(url):
    assert shown(url) == url


def write_log(logs, attempt, size):
    with open(logs.stem(attempt) + ".out", "wb") as file:
        file.write(bytes(size))


def test_the_oldest_logs_go_when_the_total_is_passed_but_not_a_running_one(tmp_path):
    logs = Logs(tmp_path, 25_000)
    write_log(logs, 1, 10_000)
    write_log(logs, 2, 10_000)
    logs.take_stock(running={"1"})
    for attempt in (3, 4):
        write_log(logs, attempt, 10_000)
        logs.ended(attempt, 10_000, 0)
    assert [
        len(logs.read(attempt, (9_000, 0), streaming=False)[0][1]) for attempt in (1, 2, 3, 4)
    ] == [
        1000,
        0,
        1000,
        1000,
    ]


def test_logs_outlive_the_agent_but_not_the_incarnation(tmp_path):
    Logs(tmp_path, 10_000).belong_to("a")
    logs = Logs(tmp_path, 10_000)
    write_log(logs, 1, 5)
    logs.belong_to("a")
    assert logs.read(1, (0, 2**64 - 1), streaming=False) == [(0, bytes(5)), (0, b"")]
    logs.belong_to("b")
    assert logs.read(1, (0, 0), streaming=False) == [(0, b""), (0, b"")]
