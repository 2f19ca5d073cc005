"""The order in which the kernel is told to kill tasks."""

import sys
from pathlib import Path

import pytest

from slacktide_nodeagent.keeper.memory import Footprint, adjustments
from tests import cgroups
from tests.harness import eventually
from tests.nodeagent.driver import ISOLATIONS, driven
from tests.nodeagent.probes import recorded

MIB = 2**20


@pytest.mark.parametrize(
    "tasks",
    [
        [(50, [324]), (400, [353])],
        [(100, [12] * 30), (400, [353])],
        [(0, [12] * 40), (0, [200])],
        [(50, [60]), (900, [880])],
        [(1000, [5])],
    ],
)
def test_the_first_of_these_tasks_has_the_highest_score_and_all_pass_a_daemon(tasks):
    footprints = [Footprint(own * MIB, (sum(sizes) - max(sizes)) * MIB) for own, sizes in tasks]
    values = adjustments(footprints, 1000 * MIB)
    scores = [max(sizes) + value for (_, sizes), value in zip(tasks, values, strict=True)]
    assert scores[0] == max(scores)
    assert min(scores) > 100
    assert max(values) <= 1000


@pytest.mark.parametrize("isolation", ISOLATIONS[:2])
def test_memory_that_is_spread_over_processes_moves_the_other_tasks_down(tmp_path, isolation):
    def adjustment(process):
        return int(Path(f"/proc/{process.pid}/oom_score_adj").read_text())

    with cgroups.node_of_its_own() as (node, launcher):
        node.limit_memory(500 * MIB)
        with driven(tmp_path, isolation, launcher) as keeper:
            keeper.spawn("echo $$ > pids; exec sleep 600", reserved_memory_bytes=100 * MIB)
            [modest] = recorded(tmp_path, 1)
            assert adjustment(modest) == 800
            hog = f"{sys.executable} -IS -c 'import time; x = b\"x\" * 30 * 2**20; time.sleep(600)'"
            keeper.spawn(f"{hog} & {hog} & {hog}", "2")
            eventually(lambda: adjustment(modest) < 700)
