"""Valid configurations under which ordinary jobs would never run."""

import pytest

from slacktide_rm.config import load_and_warn

DEFAULT = '[scheduling]\ndefault_queue = "a"\n[queue.b]\n'


@pytest.fixture
def warnings(tmp_path):
    def warnings(text):
        (tmp_path / "cluster.toml").write_text(text)
        load_and_warn(tmp_path / "cluster.toml", (said := []).append)
        return said

    return warnings


CAUSES = {
    "a is stopped": DEFAULT + "[queue.a]\nstopped = true",
    "go to lab.a, but lab is stopped": DEFAULT + "[queue.lab]\nstopped = true\n[queue.lab.a]",
    "go to only, but": "[queue.only]\nstopped = true",
    "long jobs that name no queue go to long": "[queue.short]\n[queue.long]\nstopped = true",
    "raise queue.a.max,": DEFAULT + '[queue.a]\nmax = "0%"',
    "the max of a has no room": DEFAULT + '[queue.a]\nmax = { memory = "100M" }',
    "the max of p.a has": DEFAULT + '[queue.p]\nmax = { cores = 2 }\n[queue.p.a]\nmax = "25%"',
    "max_task_cores": DEFAULT + "[queue.a]\nmax_task_cores = 0.5",
    "max_task_memory": DEFAULT + '[queue.a]\nmax_task_memory = "100M"',
    "max_priority": DEFAULT + "[queue.a]\nmax_priority = 2",
    "only the cluster's admins": DEFAULT + "[queue.a]\nsubmitters = []",
    "jobs from group lab that name no queue go to c": DEFAULT
    + '[queue.a]\n[queue.c]\nstopped = true\n[[mapping]]\ngroup = "lab"\nqueue = "c"',
    "go to u.ana, but u is stopped": DEFAULT
    + '[queue.a]\n[queue.u]\nstopped = true\n[queue.u.ana]\n[[mapping]]\nqueue = "u.{user}"',
    "no queue can run": "[queue.a]\nstopped = true\n[queue.b]\nstopped = true",
}


@pytest.mark.parametrize("cause", CAUSES)
def test_a_warning_names_why_ordinary_jobs_would_not_run(warnings, cause):
    (warning,) = warnings(CAUSES[cause])
    assert cause in warning


@pytest.mark.parametrize(
    "text",
    [
        'node_lease = "1m"',
        DEFAULT + "stopped = true\n[queue.a]",
        DEFAULT + '[queue.a]\nshare = "0%"\nmax = { cores = 1 }',
        DEFAULT + '[queue.a]\nstopped = true\n[[mapping]]\nqueue = "b"',
    ],
)
def test_there_is_no_warning_where_ordinary_jobs_run(warnings, text):
    assert warnings(text) == []
