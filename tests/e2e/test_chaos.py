"""A short run of the chaos benchmark, and proof that its witness can tell."""

import subprocess
import sys

import pytest

from benchmarks.network import why_impossible
from benchmarks.witness import Witness, out_of_step, overlapping
from tests.harness import eventually
from tests.hosts import CHECKOUT


def start(witness, seconds, task):
    identity = {"SLACKTIDE_JOB": "1", "SLACKTIDE_TASK": str(task), "SLACKTIDE_NODE": "n1"}
    return subprocess.Popen(witness.command(seconds), env=identity)


def test_the_witness_tells_attempts_that_overlap_from_those_that_follow_each_other(tmp_path):
    witness = Witness(tmp_path)
    for _ in range(2):
        start(witness, 0.1, task=1).wait()
    with start(witness, 600, task=2) as stale:
        eventually(lambda: (1, 2) in witness.runs())
        start(witness, 0.1, task=2).wait()
        stale.terminate()

    runs = witness.runs()
    assert overlapping(runs) == [(1, 2)]
    assert [run.finished for run in runs[1, 1] + runs[1, 2]] == [True, True, False, True]


def test_the_witness_tells_a_run_that_goes_back_to_an_earlier_step(tmp_path):
    witness = Witness(tmp_path)
    for task in (1, 2):
        start(witness, 0.2, task).wait()
    record = tmp_path / "witness"
    lines = record.read_text().splitlines(keepends=True)
    record.write_text("".join(lines + lines[-2:]))

    assert out_of_step(witness.runs()) == [(1, 2)]


def test_no_guarantee_breaks_while_daemons_are_killed_and_links_are_cut():
    if reason := why_impossible():
        pytest.skip(reason)
    chaos = [sys.executable, "-m", "benchmarks.chaos", "--tasks", "200"]
    done = subprocess.run(chaos, cwd=CHECKOUT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "209 tasks, in 8 jobs" in done.stdout
