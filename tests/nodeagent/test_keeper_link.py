"""Starting a keeper, through an interpreter that is killed the first few times."""

import asyncio
import sys

import pytest

from slacktide.errors import Refused
from slacktide_nodeagent.keeper.protocol import Greeting
from slacktide_nodeagent.keeper_link import KeeperLink


def first_events(folder, monkeypatch, kills):
    python = folder / "python"
    python.write_text(
        f'#!/bin/sh\necho >> "$0.starts"\n[ $(wc -l < "$0.starts") -gt {kills} ] || kill -9 $$\n'
        f'exec {sys.executable} "$@"\n'
    )
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))

    async def meet():
        link = KeeperLink(folder, "none")
        events = await link.connect()
        await link.quit()
        await link.detach()
        return events

    return asyncio.run(meet())


def test_a_keeper_that_is_killed_as_it_starts_is_started_again(tmp_path, monkeypatch):
    assert isinstance(first_events(tmp_path, monkeypatch, kills=2)[0], Greeting)


def test_a_keeper_that_is_always_killed_ends_the_agent_with_the_signal(tmp_path, monkeypatch):
    with pytest.raises(Refused, match="signal 9 ended it 5 times"):
        first_events(tmp_path, monkeypatch, kills=100)
