"""Downloads by drivers that, like s3fs, fetch a file in parts."""

import asyncio
import os
import resource
import zipfile
from types import SimpleNamespace

import pytest
from fsspec.implementations.local import LocalFileSystem

from slacktide_nodeagent.inputs import fetcher, stager
from slacktide_nodeagent.inputs.cache import CacheEntry, Version
from slacktide_nodeagent.inputs.fetchers import FetchFailed


def test_a_source_that_changes_between_its_parts_is_refused(tmp_path, monkeypatch):
    source, copy = tmp_path / "source", tmp_path / "copy"
    source.write_text("aa")

    def get_in_parts(*_):
        first = source.read_text()[0]
        source.write_text("bb")
        os.utime(source, (1, 1))
        copy.write_text(first + source.read_text()[1])

    monkeypatch.setattr(LocalFileSystem, "get_file", get_in_parts)
    monkeypatch.setattr(resource, "setrlimit", lambda *_: None)
    with pytest.raises(ValueError, match="changed while it was being copied"):
        fetcher._download(str(source), str(copy), limit_bytes=3)


def test_an_archive_is_opened_once_for_a_download(tmp_path, monkeypatch):
    archive, copy, opened = tmp_path / "all.zip", tmp_path / "copy", []
    with zipfile.ZipFile(archive, "w") as members:
        members.writestr("one", "text")
    really_open = LocalFileSystem._open

    def counted_open(filesystem, path, *arguments, **options):
        opened.append(path)
        return really_open(filesystem, path, *arguments, **options)

    monkeypatch.setattr(LocalFileSystem, "_open", counted_open)
    monkeypatch.setattr(resource, "setrlimit", lambda *_: None)
    fetcher._download(f"zip://one::file://{archive}", str(copy), limit_bytes=9)
    assert (copy.read_text(), opened.count(str(archive))) == ("text", 1)


def watch(partial, monkeypatch, *, written_until):
    """Follow a file that has its full size throughout a download of 100 fetch timeouts."""
    partial.write_bytes(bytes(5))
    entry = CacheEntry(Version("ana", "s3://lab/reads", 5, "etag"), "key", partial, 5)
    watcher = SimpleNamespace(fetched_bytes=0, _timeout=1)
    fetching = SimpleNamespace(note_progress=lambda: None)
    now = 0

    async def download():
        done = asyncio.Future()

        def tick():
            nonlocal now
            now += 1
            if now <= written_until:
                os.utime(partial, (now, now))
            if now == 100:
                done.set_result(None)
            return now

        monkeypatch.setattr(stager, "time", SimpleNamespace(monotonic=tick))
        monkeypatch.setattr(stager, "_PROGRESS_SECONDS", 0)
        return await stager.Stager._watch(watcher, fetching, done, partial, entry)

    return asyncio.run(download()), watcher.fetched_bytes


def test_a_file_of_full_size_may_take_any_time_to_be_filled_in(tmp_path, monkeypatch):
    assert watch(tmp_path / "partial", monkeypatch, written_until=100) == (5, 5)


def test_a_file_of_full_size_that_is_no_longer_written_times_out(tmp_path, monkeypatch):
    with pytest.raises(FetchFailed, match="nothing arrived for 10s"):
        watch(tmp_path / "partial", monkeypatch, written_until=50)
