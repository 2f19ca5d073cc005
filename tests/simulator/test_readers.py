import gzip
import json

import pytest

from slacktide.errors import InvalidInput
from slacktide_simulator.readers import text
from slacktide_simulator.readers.capacity import read_capacity
from slacktide_simulator.readers.workload import read_workload
from slacktide_simulator.traces import Step

TASKS = "job,submit,cores,estimate,duration\n"
WORKLOAD = TASKS + "a,1500,0.5,60,58\na,1500,0.5,60,61\na,1500,2,60,10\nb,7,1,,5\n"
SWF = """\
; Version: 2.2
 1  10 5 100   4 -1 1024  4 200 -1 1 7 1 -1 -1 -1 -1 -1
 2  20 5  -1   4 -1   -1  4 200 -1 5 7 1 -1 -1 -1 -1 -1
 3  30 5 9.5  -1 -1   -1  2  -1 -1 0 8 1  3 -1 -1 -1 -1
 3  30 5 4.5   2 -1   -1  2  -1 -1 2 8 1  3 -1 -1 -1 -1
"""


@pytest.fixture
def saved(tmp_path):
    def save(content, name="file"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def workflow(*tasks):
    """Each task is an id, a program, a run time and its parents."""
    specification = [{"id": name, "parents": parents} for name, _, _, parents in tasks]
    execution = [
        {"id": name, "runtimeInSeconds": seconds, "command": {"program": program}}
        for name, program, seconds, _ in reversed(tasks)
    ]
    parts = {"specification": {"tasks": specification}, "execution": {"tasks": execution}}
    return json.dumps({"name": "flow", "workflow": parts})


def test_capacity_rows_may_come_in_any_order_and_the_later_of_two_counts(saved):
    capacity = read_capacity(saved("time,node,cores\n60,a,2\n0,b,1.5\n0,a,8\n60,a,4\n"))
    assert capacity.nodes == {"a": [Step(0, 8000), Step(60, 4000)], "b": [Step(0, 1500)]}
    assert capacity.mean_cores() == 9.5


def test_a_node_keeps_its_memory_until_a_row_changes_it(saved):
    capacity = read_capacity(saved("time,node,cores,memory\n0,a,8,2G\n5,a,4,\n9,a,4,1024\n"))
    assert [step.memory_bytes for step in capacity.nodes["a"]] == [2**31, 2**31, 1024]


def test_tasks_of_equal_size_and_estimate_are_one_stage(saved):
    b, a = read_workload(saved(WORKLOAD)).jobs
    assert [(s.millicores, s.durations) for s in a.stages] == [(500, [58, 61]), (2000, [10])]
    assert (a.submit, b.submit, b.stages[0].estimate_seconds) == (1500, 7, None)


def test_optional_columns_are_read(saved):
    content = TASKS.strip() + ",user,priority,memory,queue,name,stage,after\n"
    content += "1,0,1,5m,9,ann,5,2G,etl,'=sum,map,\n1,0,1,1,2,ann,5,,etl,'=sum,reduce,map\n"
    (job,) = read_workload(saved(content)).jobs
    first, second = job.stages
    assert (job.user, job.priority, job.queue, job.name) == ("ann", 5, "etl", "=sum")
    assert (first.memory_bytes, first.estimate_seconds, second.after) == (2**31, 300, [first.name])


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + WORKLOAD.replace("\n", "\r\n"),
        WORKLOAD.replace("\n", "\r"),
        WORKLOAD.replace(",", ";").replace("0.5", "0,5"),
        WORKLOAD.replace(",", "\t"),
        WORKLOAD.replace(",", " , "),
        WORKLOAD.replace("1500", '"1,500"'),
        WORKLOAD.replace(TASKS, TASKS.upper()),
        WORKLOAD + "# c,9,1,5,5\n",
        "# " + WORKLOAD,
        '"Big" jobs\n' + WORKLOAD,
        WORKLOAD.replace(",,", ",-,").replace(",", "  "),
        "Jobs of March\n\n" + WORKLOAD.replace("\n", "\n,,,,\n\n"),
        WORKLOAD.replace("b,7", "# from another file\n" + TASKS + "b,7"),
    ],
)
def test_a_workload_as_people_save_it_reads_the_same(saved, content):
    assert read_workload(saved(content)) == read_workload(saved(WORKLOAD))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is empty"),
        ("a,b\n1,2\n", "is not a workload"),
        (TASKS, "has no jobs"),
        ("job,submit,cores,estimate,duraton\n", "no column 'duration'"),
        (TASKS.strip() + ",cores\n", "two columns named 'cores'"),
        (TASKS + "1,0,1,5,soon\n", "line 2: duration must be a number, not 'soon'"),
        (TASKS + "1,0,1,5,nan\n", "must be a number"),
        (TASKS + "1,0,1,5\n", "duration has no value"),
        (TASKS + "1,-4,1,5,5\n", "from 0 to 100 years"),
        (TASKS + "1,0,0,5,5\n", "at least 0.001 cores"),
        (TASKS + "1,0,1,5,5,5\n", "line 2 has 6 cells, but the header in line 1 has 5"),
        (TASKS + "1,0,1,5,5\n1,9,1,5,5\n", "line 3: job '1' has another submit .* line 2"),
        (TASKS.replace(",", ";") + "1;1.500;1;5;5\n", "thousands or a fraction"),
        (TASKS.strip() + ",priority\n1,0,1,5,5,9\n", "from 1 .* to 5"),
        (TASKS.strip() + ",after\n1,0,1,5,5,map\n", "no stage 'map'"),
        (WORKLOAD + "Total,4507,4,180,134\n", "line 6, 'Total', looks like a sum"),
        (WORKLOAD + "#c,9,1,5,5\n", "line 6 could be a comment or a row"),
        (TASKS.strip() + ',name\n1,0,1,5,5,"x\n2,0,1,5,5,y\n', "line 2 has a quote"),
        (TASKS.replace(",", "\t") + "1\t0\t1\t5\t1,500\n", "thousands or a fraction"),
        ("job submit cores estimate duration priority\n1 0 1   60 5\n", "line 2 has 5 cells"),
        ("JobID|JobName|AllocCPUS|State\n7|sh|4|COMPLETED\n", "sacct lacks Submit, Elapsed"),
        ("JobID   JobName  AllocCPUS\n------ -------- ----------\n7 sh 4\n", "Slurm's sacct"),
        (WORKLOAD.encode("utf-16"), "not UTF-8"),
        (TASKS + "x\n" * 2_000_000, "more than the limit of 2,000,000 lines"),
        (TASKS + "," * 200_000, "line 2 is over the limit"),
        (SWF + "4 40 5\n", "line 6: an SWF record has 18 fields"),
        ("job0\t1\t1\t5\t5\t5\njob1\t2\n", "line 2: a SWIM record has 6 fields"),
        ('{"workflow": {"tasks": []}}', "not WfFormat 1.5"),
        ('{"x":' + "[" * 100_000, "not WfFormat 1.5"),
        (workflow(("a", "p", 1, ["ghost"])), "'ghost', which is not a task"),
    ],
    ids=lambda value: repr(value[-30:]),
)
def test_a_bad_workload_is_refused_with_its_cause(saved, content, message):
    with pytest.raises(InvalidInput, match=message):
        read_workload(saved(content))


def test_a_note_names_a_misspelt_column(saved):
    workload = read_workload(saved(TASKS.strip() + ",memroy\n1,0,1,5,5,2G\n"))
    assert workload.notes == ["Ignored the workload's unknown columns: 'memroy'."]


def test_a_file_that_unpacks_past_the_limit_is_refused(saved, monkeypatch):
    monkeypatch.setattr(text, "MAX_FILE_BYTES", 2**20)
    with pytest.raises(InvalidInput, match="limit of 1 MiB"):
        read_workload(saved(gzip.compress(b"\n" * 2**21), "log.swf.gz"))


def test_a_cut_gzip_file_is_refused(saved):
    with pytest.raises(InvalidInput, match="damaged"):
        read_workload(saved(gzip.compress(SWF.encode())[:-20], "log.swf.gz"))


def test_swf_is_read_gzipped_and_says_what_it_skipped(saved):
    workload = read_workload(saved(gzip.compress(SWF.encode()), "log.gz"))
    (first,), (second,) = (job.stages for job in workload.jobs)
    assert (first.millicores, first.estimate_seconds, first.memory_bytes) == (4000, 200, 2**22)
    assert (second.millicores, second.estimate_seconds, second.durations) == (2000, None, [9.5])
    assert [job.user for job in workload.jobs] == ["user-7", "user-8"]
    assert workload.notes == [
        "Skipped 1 record with no run time.",
        "Skipped 1 record for part of a job that has its own record.",
    ]


def test_swim_tasks_are_derived_from_bytes(saved):
    content = f"job0\t5\t5\t{4 * 2**30}\t{2**30}\t0\tinputPath1\t\t\njob1\t9\t4\t0\t0\t0\n"
    both, map_only = read_workload(saved(content)).jobs
    assert [(stage.durations, stage.after) for stage in both.stages] == [
        ([10 + 20] * 4, ()),
        ([10 + 16], ("map",)),
    ]
    assert [stage.durations for stage in map_only.stages] == [[10]]


def test_workflow_tasks_share_a_stage_only_where_the_graph_stays_the_same(saved):
    content = workflow(
        ("a1", "align", 2, []),
        ("a2", "align", 4, []),
        ("a3", "align", 9, []),
        ("m", "merge", 1, ["a1", "a2"]),
    )
    pair, alone, merge = read_workload(saved(content)).jobs[0].stages
    assert (pair.durations, alone.durations, merge.after) == ([2, 4], [9], [pair.name])
    assert pair.estimate_seconds == alone.estimate_seconds == 5


@pytest.mark.parametrize(
    ("name", "jobs", "tasks"),
    [
        ("tasks/azure-seismic.csv", 56, 663),
        ("tasks/cerit-genomics.csv", 582, 7090),
        ("swf/KTH-SP2.swf", 10_000, 10_000),
        ("swf/HPC2N.swf", 3145, 3145),
        ("swim/FB-2009_samples_24_times_1hr_0.tsv", 5894, None),
        ("swim/FB-2010_samples_24_times_1hr_withInputPaths_0.tsv", 25_428, None),
        ("wfformat/1000genome-chameleon-2ch-100k-001.json", 1, 52),
        ("wfformat/blast-chameleon-small-001.json", 1, 43),
        ("wfformat/epigenomics-chameleon-hep-1seq-100k-001.json", 1, 41),
        ("wfformat/seismology-chameleon-100p-001.json", 1, 101),
    ],
)
def test_published_workloads_are_read_whole(real_data, name, jobs, tasks):
    workload = read_workload(real_data / "workloads" / name)
    assert len(workload.jobs) == jobs
    assert tasks in (None, sum(job.tasks for job in workload.jobs))
