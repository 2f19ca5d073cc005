import pytest

from slacktide._cli.summary import summary
from slacktide._rpc.replies import job_status
from slacktide.api.v1 import jobs_pb2

MIB = 2**20


def lines(took=100, quiet=False, **stage):
    stage = {"name": "main", "millicores": 1000, "nodes": 1, "longest_seconds": took, **stage}
    job = jobs_pb2.Job(id=7, started_at=1, ended_at=1 + took, counts={"succeeded": 1})
    job.stages.add(**stage)
    return summary(job_status(job), quiet=quiet)


@pytest.mark.parametrize(
    ("stage", "flags"),
    [
        ({"memory_bytes": 8192 * MIB, "peak_memory_bytes": 700 * MIB}, "--memory 896M"),
        ({"peak_memory_bytes": 3000 * MIB}, "--memory 4G"),
        ({"memory_bytes": 100 * MIB, "raised_memory_bytes": 400 * MIB}, "--memory 400M"),
        ({"millicores": 8000, "used_millicores": 1700}, "--cores 2"),
        ({"time_limit_seconds": 86400}, "--time-limit 5m"),
        ({"time_limit_seconds": 105}, "--time-limit 5m"),
    ],
)
def test_a_stage_that_asked_amiss_is_told_what_to_ask_for(stage, flags):
    assert lines(**stage)[1].endswith(f"Next time: {flags}")


def test_a_job_that_asked_well_gets_one_line_and_after_run_none():
    fitting = {"memory_bytes": 1024 * MIB, "peak_memory_bytes": 700 * MIB, "used_millicores": 900}
    assert lines(**fitting) == ["job 7 succeeded: 1 task in 1m40s, with 0s of core time"]
    assert lines(quiet=True, **fitting) == []


def test_run_gives_no_advice_after_a_brief_command():
    wasteful = {"memory_bytes": 8192 * MIB, "peak_memory_bytes": MIB}
    assert lines(took=5, quiet=True, **wasteful) == []
    assert len(lines(took=60, quiet=True, **wasteful)) == 2
