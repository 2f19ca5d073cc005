from dataclasses import replace

import pytest

from slacktide import JobSpec, StageSpec
from slacktide._formats.job_rules import check_job, in_running_order
from slacktide._rpc.specs import job_from_wire, job_to_wire
from slacktide.errors import InvalidInput
from slacktide.spec import OnShrink

STAGE = StageSpec(command=("true",))


def stage(name, *after):
    return replace(STAGE, name=name, after=after)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"command": ()}, "command is empty"),
        ({"command": "ls -l"}, "list of arguments"),
        ({"command": ["a\0b"]}, "NUL"),
        ({"command": ["x" * 600_000]}, "put the data in a file"),
        ({"name": "../up"}, "cannot be the name of a stage"),
        ({"millicores": 0}, "cores must be"),
        ({"memory_bytes": 0}, "memory must be"),
        ({"estimate_seconds": float("nan")}, "estimate must be"),
        ({"retries": -1}, "retries must be"),
        ({"retries": 1, "at_most_once": True}, "cannot have retries"),
        ({"resources": {"Cores": 1}}, "use --cores"),
        ({"resources": {"gpu": 0}}, "amount of gpu"),
        ({"array": "1-2", "each_input": ["/a"]}, "not both"),
        ({"array": "1-20000000"}, "above the limit of 10,000,000"),
        ({"array": "1-2", "stdout": "/out.txt"}, "overwrite each other"),
        ({"cwd": "here"}, "must be absolute"),
        ({"after": ["mian"]}, "did you mean 'main'"),
    ],
)
def test_a_bad_stage_is_refused_with_its_cause(changes, cause):
    with pytest.raises(InvalidInput, match=cause):
        check_job(JobSpec(stages=[replace(STAGE, **changes)]))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"name": "red\x1b[31m"}, "one line"),
        ({"priority": 6}, "from 1"),
        ({"after": [0]}, "count from 1"),
        ({"stages": []}, "nothing to run"),
        ({"stages": [stage("a"), stage("a")]}, "two stages are named 'a'"),
        ({"stages": [stage("a", "b"), stage("b", "a")]}, "cycle: a -> b -> a"),
    ],
)
def test_a_bad_job_is_refused_with_its_cause(changes, cause):
    with pytest.raises(InvalidInput, match=cause):
        check_job(replace(JobSpec(stages=[STAGE]), **changes))


def test_a_refusal_never_repeats_the_value_of_a_variable():
    with pytest.raises(InvalidInput, match="KEY") as refusal:
        check_job(JobSpec(stages=[STAGE], env={"KEY=hunter2": "hunter2"}))
    assert "hunter2" not in str(refusal.value)


def test_stages_are_put_after_those_that_they_wait_for():
    stages = [stage("report", "join"), stage("join", "a", "b"), stage("a"), stage("b")]
    assert [each.name for each in in_running_order(stages)] == ["a", "b", "join", "report"]


def test_every_field_of_a_valid_job_survives_the_wire():
    full = StageSpec(
        command=("a", "b"),
        name="map",
        millicores=500,
        memory_bytes=7,
        resources={"gpu": 1},
        require={"disk": "ssd"},
        estimate_seconds=1.5,
        time_limit_seconds=2.5,
        retries=3,
        on_shrink=OnShrink.RESTART,
        each_input=("/x",),
        inputs=("/y",),
        cache=True,
        after=("main",),
        cwd="/",
        env={"A": "b"},
        stdout="/o",
        stderr="/e",
    )
    first = replace(STAGE, array="1-3", at_most_once=True)
    name = "Zo\u00eb\u00a0\U0001f469\u200d\U0001f52c"
    spec = JobSpec(
        stages=(first, full), name=name, queue="q", priority=1, after=(4,), env={"C": ""}
    )
    check_job(spec)
    assert job_from_wire(job_to_wire(spec)) == spec
