"""This module tracks the inputs that are local here, and which the RM has yet to hear of."""

import asyncio
import concurrent.futures
import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice

import structlog

from slacktide._formats.text import is_utf8
from slacktide._protocol.messages import InputChange
from slacktide.errors import InvalidInput
from slacktide_nodeagent.threads import in_thread, start_thread

log = structlog.get_logger()

MAX_DATA_FILES = 50_000
_MAX_NEWS_BYTES = 192 * 1024
_ENTRY_BYTES = 32
_RESCAN_SECONDS = 2.0
_CHECK_SECONDS = 2.0
_LONGEST_PAUSE_SECONDS = 3600.0
# Scans are spaced out so that they take about this share of the time at most.
_RESCAN_SHARE = 0.002


class LocalInputs:
    def __init__(self, on_news: Callable[[], None]) -> None:
        self._on_news = on_news
        self._here: dict[tuple[str, str], int] = {}
        self._told: dict[tuple[str, str], int] = {}
        self._changed: set[tuple[str, str]] = set()

    @property
    def has_news(self) -> bool:
        return bool(self._changed)

    def set(self, source: str, user: str, size: int | None) -> None:
        """A size of None means that it is no longer here."""
        key = source, user
        if size is None:
            self._here.pop(key, None)
        else:
            self._here[key] = size
        if size == self._told.get(key):
            self._changed.discard(key)
        else:
            self._changed.add(key)
            self._on_news()

    def start_afresh(self) -> None:
        self._told, self._changed = {}, {*self._here}

    def take_news(self) -> list[InputChange]:
        """As much of what was added and removed as fits in one report."""
        news, size = [], 0
        while self._changed and size < _MAX_NEWS_BYTES:
            key = self._changed.pop()
            size += _ENTRY_BYTES + len("".join(key).encode())
            if key in self._here:
                self._told[key] = self._here[key]
            else:
                del self._told[key]
            news.append((key, self._here.get(key)))
        return news


def check_data_folders(folders: Sequence[str]) -> None:
    """One that does not answer must not keep the agent from its tasks."""
    answers = {folder: start_thread(partial(os.path.isdir, folder)) for folder in folders}
    concurrent.futures.wait(answers.values(), _CHECK_SECONDS)
    for folder, is_folder in answers.items():
        if not is_folder.done():
            log.warning("a data folder does not answer", folder=folder)
        elif not is_folder.result():
            raise InvalidInput(f"the data folder {folder} is not a folder on this machine")


async def follow_data_folders(folders: Sequence[str], locality: LocalInputs) -> None:
    """Each is scanned by itself, so that one that hangs holds up no other."""
    counts = dict.fromkeys(folders, 0)
    await asyncio.gather(*(_follow(folder, counts, locality) for folder in counts))


async def _follow(folder: str, counts: dict[str, int], locality: LocalInputs) -> None:
    """`counts` has the number of files that each folder has been found to hold."""
    known: dict[str, int] = {}
    while True:
        began = time.monotonic()
        files = await in_thread(lambda: list(islice(_files_under(folder), MAX_DATA_FILES)))
        room = MAX_DATA_FILES - sum(counts.values()) + len(known)
        found = dict(files[:room])
        counts[folder] = len(found)
        if len(found) == room > len(known):
            log.warning("only the first files in the data folders count as local", folder=folder)
        for path in known.keys() | found.keys():
            if known.get(path) != found.get(path):
                locality.set(path, "", found.get(path))
        known = found
        pause = (time.monotonic() - began) / _RESCAN_SHARE
        await asyncio.sleep(min(max(_RESCAN_SECONDS, pause), _LONGEST_PAUSE_SECONDS))


def _files_under(folder: str) -> Iterator[tuple[str, int]]:
    for parent, _, names in os.walk(folder):
        for path in filter(is_utf8, (os.path.join(parent, name) for name in names)):
            with contextlib.suppress(OSError):
                yield path, os.stat(path).st_size
