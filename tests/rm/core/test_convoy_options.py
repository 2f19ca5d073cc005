"""Only tasks whose options are all known to be safe wait in a convoy."""

from dataclasses import dataclass, fields

import pytest

from slacktide.spec import JobSpec, StageSpec
from slacktide_rm.core.attempts.live import command_key
from slacktide_rm.core.convoys import SAFE_OPTIONS
from slacktide_scheduler.model.routing import Submitter
from tests.virtual import cluster_of


@dataclass(frozen=True, slots=True, kw_only=True)
class NewStage(StageSpec):
    made_up: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class NewJob(JobSpec):
    made_up: int | None = None


def gets_a_convoy(stage, job):
    cluster = cluster_of(1)
    spec = NewJob(stages=[NewStage(command=("true",), array="1-100", **stage)], **job)
    manager = cluster.core.jobs.submit(spec, Submitter("ann"), cluster.now)
    for _ in range(10):
        cluster.core.attempts.track_records.note_success(
            command_key(manager, manager.stages[0]), 0.001
        )
    cluster.core.step(cluster.now)
    assert manager.job.allocations
    return bool(manager.job.followers)


@pytest.mark.parametrize("stage", [{}, {"retries": 2, "env": {"A": "b"}}, {"collect": []}])
def test_safe_options_and_unset_ones_allow_a_convoy(stage):
    assert gets_a_convoy(stage, {"name": "named"})


@pytest.mark.parametrize("value", [0, 1])
def test_an_option_that_nobody_has_listed_allows_none(value):
    assert not gets_a_convoy({"made_up": value}, {})
    assert not gets_a_convoy({}, {"made_up": value})


def test_every_safe_option_exists():
    assert {field.name for field in (*fields(JobSpec), *fields(StageSpec))} >= SAFE_OPTIONS
