import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from slacktide._formats.bundles import MAX_BUNDLE_ENTRIES
from slacktide.errors import InvalidInput
from slacktide_nodeagent.files import cache
from slacktide_nodeagent.files.pending_uploads import KEPT_DAYS, surplus
from slacktide_nodeagent.files.selection import select

FILES = ["a.txt", "b[1].csv", ".hidden", "out/c.txt", "out/.d", "out/deep/e.txt"]


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.txt", ["a.txt"]),
        ("./out//*.txt", ["out/c.txt"]),
        ("**/*.txt", ["a.txt", "out/c.txt", "out/deep/e.txt"]),
        ("**/" * 100 + "e.txt", ["out/deep/e.txt"]),
        ("b[1].csv", ["b[1].csv"]),
        (".h*", [".hidden"]),
        ("out/", ["out/.d", "out/c.txt", "out/deep/e.txt"]),
        ("*", [*set(FILES) - {".hidden"}, "empty/"]),
        (".", [*FILES, "empty/"]),
        ("empty", ["empty/"]),
        ("empty/*", []),
        ("A.TXT", []),
    ],
)
def test_globs_match_as_in_a_shell_and_a_folder_brings_all_it_holds(scratch, pattern, expected):
    for folder in ("out/deep", "empty"):
        os.makedirs(folder)
    for path in FILES:
        (scratch / path).touch()
    selection = select([pattern])
    assert sorted(selection.sources) == sorted(expected)
    assert selection.unmatched == ([] if expected else [pattern])


def test_too_many_files_are_refused(scratch):
    for number in range(MAX_BUNDLE_ENTRIES + 1):
        (scratch / str(number)).touch()
    with pytest.raises(InvalidInput, match="limit of 10,000"):
        select(["*"])


def test_a_name_that_is_not_utf8_is_refused(scratch):
    (scratch / os.fsdecode(b"caf\xe9")).touch()
    with pytest.raises(InvalidInput, match="not UTF-8"):
        select(["*"])


def test_kept_folders_go_after_their_days(tmp_path):
    for name, days in (("old", KEPT_DAYS + 0.1), ("new", KEPT_DAYS - 0.1)):
        (tmp_path / name / "inner").mkdir(parents=True)
        then = (tmp_path / name).stat().st_mtime - days * 86400
        os.utime(tmp_path / name, (then, then))

    assert surplus(tmp_path, 2**30) == [tmp_path / "old"]


def test_the_oldest_kept_folders_go_when_the_total_is_passed_but_never_the_newest(tmp_path):
    for age, name in enumerate("abc"):
        (tmp_path / name / "inner").mkdir(parents=True)
        (tmp_path / name / "inner" / "result").write_bytes(os.urandom(100_000))
        then = (tmp_path / name).stat().st_mtime - age * 60
        os.utime(tmp_path / name, (then, then))
    assert surplus(tmp_path, 400_000) == []
    assert surplus(tmp_path, 250_000) == [tmp_path / "c"]
    assert surplus(tmp_path, 1) == [tmp_path / "b", tmp_path / "c"]


def test_tasks_share_one_download_and_the_least_recently_used_copy_goes(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_MAX_BYTES", 2)
    store, downloads = cache.SentFileCache(tmp_path), []

    def read(name):
        def download():
            downloads.append(name)
            yield name.encode()

        return b"".join(store.read(name, 1, download()))

    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(read, "a" * 50)) == {b"a"}
    assert b"".join(map(read, "bacab")) == b"bacab"
    assert downloads == list("abcb")
    assert sorted(os.listdir(tmp_path)) == ["a", "b"]


def test_a_download_that_breaks_leaves_no_copy(tmp_path):
    def broken():
        yield b"half"
        raise ConnectionError

    store = cache.SentFileCache(tmp_path)
    with pytest.raises(ConnectionError):
        list(store.read("a", 5, broken()))
    assert list(store.read("a", 5, iter([b"whole"]))) == [b"whole"]
