"""A Slurm cluster's history is read as sacct prints it."""

import pytest

from slacktide.errors import InvalidInput
from slacktide_simulator.engine import simulate
from slacktide_simulator.fitting import fit
from slacktide_simulator.readers.workload import read_workload
from slacktide_simulator.scenario import Scenario
from slacktide_simulator.traces import CapacityTrace, Step

GIB = 2**30
DAY = "2026-05-11T"
HISTORY = f"""\
JobID|JobName|User|Partition|Submit|Start|Elapsed|Timelimit|NNodes|AllocCPUS|ReqMem|State
40|a|b|ana|mpi|{DAY}08:00:00|{DAY}08:00:09|1-02:00:00|2-00:00:00|2|16|8G|TIMEOUT
40.batch|batch|||{DAY}08:00:09|{DAY}08:00:09|1-02:00:00||1|8||CANCELLED
40.0|solver|||{DAY}08:00:10|{DAY}08:00:10|1-01:59:59||2|16||CANCELLED
41_1|"fit|bo|cpu|{DAY}08:10:00|{DAY}08:10:00|00:05:00|Partition_Limit|1|2|512Mc|COMPLETED
41_2|"fit|bo|cpu|{DAY}08:10:00|{DAY}08:10:00|00:00:00|Partition_Limit|1|2|512Mc|FAILED
41_[3-9%2]|"fit|bo|cpu|{DAY}08:10:00|Unknown|00:00:00|Partition_Limit|1|2|512Mc|PENDING
42|x|bo|cpu,mpi|{DAY}08:20:00|None|00:00:00|10:00|1|0|1G|CANCELLED by 1001
43|x|bo|cpu|{DAY}08:25:00|{DAY}08:25:00|00:00:30|UNLIMITED|1|1|0n|REQUEUED
43|x|bo|cpu|{DAY}08:30:00|{DAY}08:31:00|00:20:00|UNLIMITED|1|1|0n|RUNNING
"""


def read(tmp_path, text):
    (path := tmp_path / "history.txt").write_text(text)
    return read_workload(path)


def size(job):
    [s] = job.stages
    return s.nodes, s.millicores, s.memory_bytes, s.estimate_seconds, s.durations


def test_jobs_and_arrays_that_ran_count_once_and_their_steps_do_not(tmp_path):
    workload = read(tmp_path, HISTORY)
    assert [(j.id, j.name, j.user, j.queue, j.submit) for j in workload.jobs] == [
        ("40", "a|b", "ana", "mpi", 0),
        ("41", '"fit', "bo", "cpu", 600),
        ("43", "x", "bo", "cpu", 1800),
    ]
    assert list(map(size, workload.jobs)) == [
        (2, 8000, 4 * GIB, 172800, [93600]),
        (1, 2000, GIB, None, [300, 1]),
        (1, 1000, None, None, [1200]),
    ]
    assert workload.notes == [
        "Skipped 2 records of work that never ran.",
        "Skipped 1 record that a later one of the same job replaces.",
        "Took the time so far for 1 job that had not ended.",
        "Time 0 is when the first job arrived, 2026-05-11 08:00:00.",
    ]


def test_a_closing_bar_or_another_delimiter_changes_nothing(tmp_path):
    plain = HISTORY.replace("a|b|", "ab|").replace('"', "")
    jobs = read(tmp_path, plain).jobs
    assert read(tmp_path, plain.replace("\n", "|\r\n")).jobs == jobs
    assert read(tmp_path, plain.replace("|", "\t")).jobs == jobs


@pytest.mark.parametrize(
    ("header", "row"),
    [
        (
            "JobIDRaw|Submit|ElapsedRaw|TimelimitRaw|AllocTRES",
            "7|1778486400|90|60|billing=8,cpu=8,gres/gpu=1,mem=3G,node=2",
        ),
        (
            "jobid|eligible|start|end|timelimit|ncpus|allocnodes|reqmem",
            f"7+1|{DAY}08:00:00|{DAY}08:00:00|{DAY}08:01:30|01:00:00|8|2|1.50Gn",
        ),
        (
            "State|ReqMem|NNodes|ReqCPUS|Timelimit|Elapsed|Submit|JobID",
            f"COMPLETED|3072M|2|8|01:00:00|01:30|{DAY}08:00:00|7",
        ),
    ],
)
def test_the_usual_columns_and_units_say_the_same(tmp_path, header, row):
    [job] = read(tmp_path, f"{header}\n{row}\n").jobs
    assert size(job) == (2, 4000, 1.5 * GIB, 3600, [90])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (HISTORY.replace(f"{DAY}08:00:00", "05/11 08:00"), "line 2.*SLURM_TIME_FORMAT"),
        (HISTORY.replace("|8G|", "|lots|"), "line 2.*the memory must be"),
        (HISTORY + "44|x|bo\n", "line 11 has 3 cells"),
        (HISTORY.replace("Partition|", "Constraints|"), "line 2.*--delimiter"),
        (HISTORY.partition("\n")[0], "no jobs to simulate"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, text, cause):
    with pytest.raises(InvalidInput, match=cause):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("cores", "span"), [((16, 16), (2, 8000)), ((4,) * 5, (4, 4000)), ((32,), (1, 16000))]
)
def test_a_job_of_several_nodes_keeps_them_if_it_can_and_else_its_cores(tmp_path, cores, span):
    capacity = CapacityTrace({f"n{n}": [Step(0, each * 1000)] for n, each in enumerate(cores)})
    workload = fit(read(tmp_path, HISTORY), capacity)
    assert size(workload.jobs[0])[:2] == span
    assert sorted(simulate(Scenario(capacity, workload)).jcts) == [300, 1200, 93600]
