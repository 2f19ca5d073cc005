"""The scheduler's state is its own, and each of its choices is made in one file."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
OUTSIDE = ("rm", "jobmanager", "nodeagent", "acquirer", "simulator", "benchmarks")


def files_with(pattern, *folders):
    paths = (path for folder in folders for path in (ROOT / folder).rglob("*.py"))
    return sorted(path.name for path in paths if re.search(pattern, path.read_text()))


def test_nothing_outside_the_scheduler_reaches_into_its_state():
    reaches = r"scheduler(\.nodes)?\._\w|slacktide_scheduler\.(state|waiting|forecast)\b"
    assert files_with(reaches, *OUTSIDE) == []
    assert "test_scale.py" in files_with(reaches, "tests/scheduler")


@pytest.mark.parametrize(
    ("choice", "homes"),
    [("LARGE_CLUSTER_NODES", ["shortcuts.py"]), (r"\bOrder\.[A-Z]", ["order.py", "settings.py"])],
)
def test_each_choice_has_one_home(choice, homes):
    assert files_with(choice, "scheduler", "jobmanager", "rm/slacktide_rm/core") == homes
