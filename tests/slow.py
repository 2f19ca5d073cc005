"""Marks the tests that a plain `make test` leaves to `.ci/run`, so as to end in five minutes."""

import pytest

# Paths begin so, under tests/. Most of these start clusters, which cost seconds each.
SLOW = (
    "benchmarks/",
    "compatibility/test_upgrade.py",
    "containers/test_apptainer.py",
    "e2e/",
    "faults/",
    "gpus/test_one_host.py",
    "mpi/",
    "nodeagent/test_cgroups.py",
    "nodeagent/test_dumps.py",
    "rm/core/test_quarantine.py",
    "scheduler/test_starvation.py",
    "simulator/test_commands.py",
    "slurm/",
    "store/",
    "web/",
)
# Exceptions, so that each interface is still tried on a live cluster.
QUICK = (
    "e2e/test_cli_usage.py",
    "e2e/test_client.py",
    "e2e/test_convoys.py",
    "e2e/test_executor.py",
    "e2e/test_files.py",
    "e2e/test_logs.py",
    "e2e/test_submitting_guide.py",
    "e2e/test_tasks.py",
    "faults/test_convoys.py",
    "slurm/test_commands.py",
    "slurm/test_parsers.py",
    "store/test_blobs.py",
    "web/test_http.py",
)


def pytest_itemcollected(item):
    path = item.nodeid.removeprefix("tests/")
    if item.get_closest_marker("docker") or (path.startswith(SLOW) and not path.startswith(QUICK)):
        item.add_marker(pytest.mark.slow)
