"""Slurm's spellings, with no cluster."""

import contextlib
import io
import shlex
import subprocess
from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slacktide._formats.output_files import output_path
from slacktide._formats.slurm_jobs import TASK_ID_FACTOR
from slacktide._slurm import files, hostlist, layout, sacct, squeue, unsupported, values
from slacktide._slurm.environment import exported
from slacktide._slurm.options import Answer, names
from slacktide._slurm.records import SlurmState, parse_states
from slacktide._slurm.request import HONOURED, Dependencies
from slacktide._slurm.sbatch import OPTIONS, read_request
from slacktide._slurm.script import MAX_SCRIPT_BYTES, Script, read_script, split_directive
from slacktide.errors import InvalidInput

MIB, GIB = 2**20, 2**30
LINE = st.text(st.characters(codec="utf-8", exclude_characters="\0\n"), max_size=20)
# Close enough to real values to get past the first check.
NEAR = st.lists(
    st.sampled_from([*"0179-:,_[]%@.=? GBj\\²", "9" * 12, "gpu", "afterok", "USR1", "now"]),
    max_size=8,
).map("".join)


def request(directives, flags="", **environ):
    script = Script(f"#!/bin/sh\n#SBATCH {directives}\n")
    return read_request(script, environ, OPTIONS.parse_all(shlex.split(flags)))


@pytest.mark.parametrize(
    ("directives", "field", "expected"),
    [
        ("-t 90", "time_limit_seconds", 5400),
        ("-t90", "time_limit_seconds", 5400),
        ("--time 10:00", "time_limit_seconds", 600),
        ("--time=0:01 # rounded up", "time_limit_seconds", 60),
        ("--time='48:00:00'", "time_limit_seconds", 172800),
        ("--time=2-12", "time_limit_seconds", 216000),
        ("--time=0-1:30", "time_limit_seconds", 5400),
        ("--time=1-00:01:00", "time_limit_seconds", 86460),
        ("-t 5 -t UNLIMITED", "time_limit_seconds", None),
        ("--mem=4000", "memory_bytes", 4000 * MIB),
        ("--mem=4g", "memory_bytes", 4 * GIB),
        ('--mem "4GB"', "memory_bytes", 4 * GIB),
        ("--mem=0", "memory_bytes", None),
        ("-n 2 -c 3 --mem-per-cpu=1G", "memory_bytes", 6 * GIB),
        ("-G 2 --mem-per-gpu=1G", "memory_bytes", 2 * GIB),
        ("-N 1-4 --ntasks-per-node=8", "cores", 8),
        ("--tasks-per-node 2 --cpus-per-t 2", "cores", 4),
        ("--gpus=2 --cpus-per-gpu=3", "cores", 6),
        ("-N 2-4", "nodes", 2),
        ("-N 4 -n 2", "nodes", 2),
        ("-n 9 --ntasks-per-node 4", "nodes", 3),
        ("-w n[7-8]", "nodes", 2),
        ("-N 2 --ntasks-per-node 4", "tasks", 8),
        ("-N 2 --gres=gpu:2 --ntasks-per-gpu 3", "tasks", 12),
        ("-N 2 -n 5 -c 2", "cores", 6),
        ("-N 2 -n 4 --mem-per-cpu=1G", "memory_bytes", 2 * GIB),
        ("-N 2 --mem=1G", "memory_bytes", GIB),
        ("-N 2 -G 8", "resources", {"gpu": 4}),
        ("-N 2 --gpus-per-node 8", "resources", {"gpu": 8}),
        ("-N 2 -n 4 --gpus-per-task 3", "resources", {"gpu": 6}),
        ("--gres=gpu", "resources", {"gpu": 1}),
        ("--gres=gpu:2,lscratch:10", "resources", {"gpu": 2, "lscratch": 10}),
        ("--gres=gpu:1080ti:3", "resources", {"gpu": 3}),
        ("--gres=gpu:v100", "resources", {"gpu": 1}),
        ("--gres=gpu:0", "resources", {}),
        ("-n 2 --gpus-per-task=a100:2", "resources", {"gpu": 4}),
        ("-G a100:2", "models", {"gpu": "a100"}),
        ("--gres=gpu:a100:0", "models", {}),
        ("-O -n 20 -c 2", "cores", 2),
        ("-N 1 -w n[1-3] -x n2", "only_nodes", ["n1", "n2", "n3"]),
        ("-x a -x n[08-09],b", "exclude_nodes", ["n08", "n09", "b"]),
        ("--exclusive=user", "exclusive", True),
        ("--mem=0", "exclusive", True),
        ("--exclusive --oversubscribe", "exclusive", False),
        ("-s\n#SBATCH --exclusive\n#SBATCH -s", "exclusive", False),
        ("--exclusive --mem-per-cpu=1G", "memory_bytes", None),
        ("--propagate=STACK,CORE", "limits", ["core", "stack"]),
        ("--propagate=NONE", "limits", []),
        ("--hint=nomultithread --threads-per-core=1 -m block --time-min=5 --tmp=0", "warnings", ()),
        ("--signal=SIGUSR1@90", "alarm", (10, 90, False)),
        ("--signal B:12", "alarm", (12, 60, True)),
        ("--checkpoint=Process", "checkpoint", "process"),
        ("--grace 2m", "grace_seconds", 120),
        ("--nice", "priority", 2),
        ("--nice=0", "priority", 3),
        (
            "-d afterok:1:2,afterany:3_*,4,singleton",
            "dependencies",
            Dependencies(after=[1, 2], after_any=[3, 4], singleton=True),
        ),
    ],
)
def test_a_directive_means_what_it_does_in_slurm(directives, field, expected):
    assert getattr(request(directives), field) == expected


@pytest.mark.parametrize(
    ("directives", "cause"),
    [
        ("--nodes=4-2", "smaller number first"),
        ("-N 1 -n 8 --ntasks-per-node 4", "need 2 nodes"),
        ("-N 3 -w n[7-8]", "must name all 3"),
        ("-n 999999999", "above the limit"),
        ("-m plane=2", "block or cyclic"),
        ("-w n7 -x n[1-9]", "leaves none"),
        ("-F /absent", "cannot read"),
        ("--gres=gpu:a100:1,gpu:h100:1", "one model"),
        ("--propagate=NPROC", "cannot get the limit 'NPROC'"),
        ("--exclusive=sometimes", "--exclusive"),
        ("-c 1\n#PBS -l ncpus=4", "line 3 .* --ignore-pbs"),
        *(
            (f"--{option}", f"--{option.partition('=')[0]} .*is not supported")
            for option in (
                *("reservation=r", "licenses=matlab", "tmp=9G", "prefer=fast", "priority=9"),
                *("threads-per-core=2", "cores-per-socket=8", "sockets-per-node=2", "reboot"),
                *("extra-node-info=2:8", "ntasks-per-socket=2", "core-spec=1", "thread-spec=1"),
                *("cpu-freq=low", "gpu-freq=low", "gpu-bind=single:1", "mem-bind=map_mem:1"),
                *("gres-flags=enforce-binding", "network=system", "power=level", "mcs-label=a"),
                "kill-on-invalid-dep=no",
            )
        ),
        ("--begin=later", "not a time to begin"),
        ("-M other", "only cluster"),
        ("-d afternotok:3", "'afternotok' is not supported: use afterany"),
        ("-d aftercorr:3", "'aftercorr' is not supported.*after_each"),
        ("-d afterok:3_1", "part of an array"),
        ("-d afterok:3?afterok:4", "just one of several"),
        ("-d afterok:", "Invalid job id"),
        ("--gres=tmp:10G", "resource and a count"),
        ("-c $CORES", "--cpus-per-task: '.CORES'"),
        ("--tiem=5", "line 2 .* did you mean '--time'"),
        ("--m 5", "spell it out"),
        ("--time", "needs a value"),
        ("hetjob", "'hetjob' is not an option"),
    ],
)
def test_a_directive_that_cannot_be_honoured_is_refused(directives, cause):
    with pytest.raises(InvalidInput, match=cause):
        request(directives)


def test_the_command_line_can_drop_a_directive_that_would_be_refused():
    flags = "--reservation= --nodelist= --ignore-pbs"
    assert request("--reservation=r -w a,b\n#PBS -l ncpus=4", flags).only_nodes == []


def test_nodes_are_read_from_a_file_as_an_editor_saves_it(tmp_path):
    (path := tmp_path / "nodes").write_bytes(b"\xef\xbb\xbfn[1-2]\r\n# n3\r\nn4,n1\r\n")
    assert request(f"-N 1 -F {path}").only_nodes == ["n1", "n2", "n4"]
    assert request(f"-x {path}").exclude_nodes == ["n1", "n2", "n4"]


def test_flags_override_variables_which_override_the_script():
    assert request("--mem 1", SBATCH_MEM_PER_CPU="2").memory_bytes == 2 * MIB
    assert request("--mem 1", "--mem 3", SBATCH_MEM_PER_CPU="2").memory_bytes == 3 * MIB
    assert "no-requeue" not in request("--no-requeue", "--requeue").given


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\xef\xbb\xbf#!/bin/sh\n", "byte order mark"),
        (b"#!/bin/sh\r\ntrue\r\n", "line breaks"),
        ("#!/bin/sh\n".encode("utf-16"), "UTF-16"),
        (b"\n#!/bin/sh\n", "first line"),
        (b"#!\ntrue\n", "first line"),
        pytest.param(b"#!/bin/sh\n" + b"#" * MAX_SCRIPT_BYTES, "limit", id="large"),
    ],
)
def test_a_script_that_could_not_run_is_refused_with_the_cause(content, cause):
    with pytest.raises(InvalidInput, match=cause):
        read_script(io.BytesIO(content))


def test_export_passes_on_only_what_it_names():
    environ = {"A": "a", "B": "b", "HOME": "/h", "PATH": "/p"}
    assert exported("ALL,C='1,2'", environ, "/s") == (environ, {"C": "1,2"})
    assert exported("A,PATH", environ, "/s") == ({"A": "a", "HOME": "/h", "PATH": "/p"}, {})


@pytest.mark.parametrize(
    ("text", "moment"),
    [
        ("2026-01-31T14:00", "2026-01-31 14:00"),
        ("now-2hours", "2026-03-05 10:30"),
        ("today", "2026-03-05"),
        ("08:15", "2026-03-05 08:15"),
        ("0131", "2026-01-31"),
        ("01/31/25", "2025-01-31"),
    ],
)
def test_moments_are_local_time(text, moment):
    now = datetime(2026, 3, 5, 12, 30).timestamp()
    assert values.parse_moment(text, now) == datetime.fromisoformat(moment).timestamp()


@given(st.lists(LINE, max_size=5), LINE)
def test_quoted_words_come_back_whole(words, comment):
    assert split_directive(f" {shlex.join(words)} #{comment}") == words


@given(st.integers(1, 10**7), st.booleans())
def test_a_time_limit_reads_back_as_it_is_listed(minutes, short):
    assert values.parse_time_limit(values.format_elapsed(minutes * 60, short=short)) == minutes * 60


@given(st.integers(0, 2**20), st.integers(2, 4))
def test_a_size_reads_back_as_it_is_listed(amount, power):
    assert values.parse_memory(values.format_memory(amount * 1024**power)) == amount * 1024**power


@given(st.integers(1, 10**9 - 1), st.integers(0, 2**31 - 1))
def test_both_ids_of_a_task_name_it(job, task):
    raw = str(job * TASK_ID_FACTOR + task)
    assert values.parse_job_id(raw) == values.parse_job_id(f"{job}_{task}") == (job, str(task))


@given(
    st.lists(st.builds(str.__add__, st.sampled_from(["n", "a-1b"]), st.text("0189", max_size=3)))
)
def test_a_list_of_nodes_reads_back(hosts):
    assert hostlist.expand(hostlist.compress(hosts)) == hosts


@given(st.data(), st.lists(st.sampled_from(SlurmState)))
def test_states_are_read_by_either_name_in_any_case(data, states):
    spellings = ([s.name, s.value, s.name.lower(), s.value.title()] for s in states)
    words = [data.draw(st.sampled_from(choices)) for choices in spellings]
    assert parse_states([*words, "CG"]) == set(states)
    assert parse_states([*words, "All"]) == set(SlurmState)


@given(st.sampled_from(list(sacct.FIELDS)), st.integers(-99, 99), st.booleans())
def test_a_column_of_sacct_is_found_by_its_name_and_takes_its_width(name, width, shout):
    found, field = sacct.read_column(f"{name.upper() if shout else name}%{width}")
    assert (found, field.width) == (name, width or sacct.FIELDS[name].width)


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["", "."]), st.integers(1, 12), st.sampled_from(["", " ", "|x", " 1"])
        ),
        min_size=1,
    ),
    st.text("ab 1%,", max_size=15),
)
def test_both_kinds_of_format_fit_a_cell_as_printf_does(columns, cell):
    fields = [layout.Field("j", "name", "NAME", str)]
    expected = "".join(f"%{'' if dot else '-'}{n}.{n}s" % cell + end for dot, n, end in columns)
    for options in (
        {"format": "".join(f"%{dot}{n}j{end}" for dot, n, end in columns)},
        {"Format": ",".join(f"Name:{dot}{n}{end}" for dot, n, end in columns)},
    ):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            layout.read_layout(options, "", fields).show([cell], {"noheader": ""})
        assert printed.getvalue() == f"{expected}\n"


@given(st.lists(st.integers(0, 10**7)))
def test_listings_sort_durations_by_their_length(seconds):
    texts = [values.format_elapsed(each, short=True) for each in seconds]
    assert sorted(texts, key=layout.natural) == [
        text for _, text in sorted(zip(seconds, texts, strict=True))
    ]


@settings(max_examples=15)
@given(st.lists(st.text("$`'\"(){}*;&~! \nab", min_size=1), min_size=1, max_size=8))
def test_the_shell_expands_nothing_in_a_file_name(texts):
    facts = files.Facts(name="$a *", user="", is_array=False, step=None)
    words = " ".join(files.shell_word(f"{text}%x%3j", facts, f"/{text}") for text in texts)
    printed = subprocess.check_output(
        ["/bin/bash", "-c", f"printf '%s\\0' {words}"],
        env={"SLACKTIDE_JOB": "7"},
        text=True,
    )
    assert printed.split("\0")[:-1] == [f"/{text}/{text}$a *007" for text in texts]


@given(st.lists(st.sampled_from(["{", "}", "task", "job", ":2", "a"])).map("".join))
def test_the_node_expands_nothing_in_a_file_name_but_slurms_placeholders(text):
    facts = files.Facts(name=text, user="", is_array=True, step=None)
    pattern = files.outputs(request(f"-a 1-9 -o {text}%x%3a-%j"), facts, f"/a{text}", [])[0]
    path = output_path(pattern, job=7, stage="array", task=2, attempt=1, node="n1")
    assert path == f"/a{text}/{text}{text}002-70000000002"


@settings(max_examples=300)
@given(st.dictionaries(st.sampled_from(names(HONOURED + unsupported.OF_BOTH)), NEAR, max_size=2))
def test_any_value_of_an_option_is_read_or_refused(flags):
    with contextlib.suppress(InvalidInput):
        read = read_request(Script("#!/bin/sh"), {}, flags)
        assert read.cores >= (1 if "overcommit" in flags else read.tasks) >= 1


@given(NEAR | LINE)
def test_any_text_is_read_or_refused_in_one_line(text):
    for parse in (
        request,
        values.parse_job_id,
        hostlist.expand,
        sacct.read_column,
        lambda text: parse_states([text]),
        lambda text: layout.sort([], text, squeue.FIELDS),
        lambda text: values.parse_moment(text, 1.8e9),
        lambda text: layout.read_layout({"format": text}, "", squeue.FIELDS),
        lambda text: layout.read_layout({"Format": text}, "", squeue.FIELDS),
    ):
        try:
            parse(text)
        except (InvalidInput, Answer) as error:
            refusal = str(error)
        else:
            refusal = ""
        assert "\n" not in refusal
