"""What a node makes of its probe's answers."""

import asyncio

import pytest

from slacktide_nodeagent.checkpoints import ability

SLOW = "the node's probe did not finish in 40 s"


@pytest.mark.parametrize(
    ("answers", "told"),
    [
        ([""], []),
        (["CRIU is not installed"], ["CRIU is not installed"]),
        ([SLOW, SLOW, ""], [SLOW, ""]),
    ],
)
def test_only_a_slow_probe_is_made_again_and_the_server_hears_each_change(
    monkeypatch, answers, told
):
    left, heard, node = list(answers), [], ability.MoveAbility()

    async def probe():
        return left.pop(0)

    monkeypatch.setattr(ability.movability, "checkpoint_obstacle", probe)
    monkeypatch.setattr(ability, "_FIRST_RETRY_SECONDS", 0)
    asyncio.run(node.find_out(lambda: heard.append(node.obstacle)))
    assert (left, heard) == ([], told)
    assert asyncio.run(node.known_obstacle()) == answers[-1]
