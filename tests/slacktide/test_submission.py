import os
import re
from datetime import timedelta
from pathlib import Path

import fsspec
import pytest

from slacktide import JobSpec, StageSpec
from slacktide._cli.submit import run
from slacktide._submit.options import JOB_OPTIONS, OPTIONS, STAGE_OPTIONS, SubmitOptions
from slacktide._submit.prepare import prepare
from slacktide.errors import InvalidInput

BASH = ("bash", "-o", "pipefail", "-c")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gps").mkdir()
    for name in ("b.txt", "a.txt", "[x].log"):
        (tmp_path / "gps" / name).touch()
    return tmp_path


def job_of(work=("true",), **options):
    return prepare(work, options).spec


def stage_of(work=("true",), **options):
    (stage,) = job_of(work, **options).stages
    return stage


def job_file(text, name="job.toml"):
    Path(name).write_text(text)
    return Path(name)


def test_python_options_are_named_as_the_flags_are():
    flags = {param.name for param in run.params} - {"work", "stdin", "tty"}
    assert flags | {"streamed"} == set(SubmitOptions.__annotations__)
    assert stage_of(**dict.fromkeys(SubmitOptions.__annotations__)) == stage_of()


def test_each_option_of_a_job_or_a_stage_has_a_field_to_go_in():
    # These two act through `env` and `cwd`.
    for spec, names in (
        (JobSpec, {*JOB_OPTIONS} - {"no_env"}),
        (StageSpec, {*STAGE_OPTIONS} - {"scratch"}),
    ):
        assert {OPTIONS[name].field or name for name in names} <= spec.__dataclass_fields__.keys()


def test_each_job_gets_the_environment_of_its_own_moment(here, monkeypatch):
    monkeypatch.setenv("COLOUR", "teal")
    first = prepare(["true"], {}).spec
    assert "COLOUR" not in prepare(["true"], {"no_env": True}).spec.env
    prepare(["true"], {}).spec.env["COLOUR"] = "spoilt"
    assert prepare(["true"], {}).spec.env["COLOUR"] == "teal"
    monkeypatch.setenv("COLOUR", "plum")
    assert (first.env["COLOUR"], prepare(["true"], {}).spec.env["COLOUR"]) == ("teal", "plum")
    monkeypatch.delenv("COLOUR")
    assert "COLOUR" not in prepare(["true"], {}).spec.env


def test_a_command_runs_in_the_submitters_folder_and_environment(here, monkeypatch):
    monkeypatch.setenv("COLOUR", "teal")
    job = job_of(["/opt/bin/simulate", "--key", 12, Path("in")])
    assert (job.name, job.env["COLOUR"]) == ("simulate", "teal")
    assert job.stages == (
        StageSpec(command=("/opt/bin/simulate", "--key", "12", "in"), cwd=str(here)),
    )


@pytest.mark.parametrize(
    ("line", "name"), [("./go.sh secret", "go.sh"), ("KEY=secret go", "bash"), ("(a)", "bash")]
)
def test_a_shell_line_is_named_for_its_program_alone(line, name):
    job = job_of(None, shell=line)
    assert (job.name, job.stages[0].command) == (name, (*BASH, line))


@pytest.mark.parametrize("estimate", ["2h", 7200, 7200.0, timedelta(hours=2)])
def test_a_duration_is_text_seconds_or_a_timedelta(estimate):
    assert stage_of(estimate=estimate).estimate_seconds == 7200


@pytest.mark.parametrize(
    ("array", "spelled"),
    [(range(1, 10**6), "1-999999"), (range(0, 9, 4), "0-8:4"), ([5, 2], "5,2")],
)
def test_an_array_may_be_a_range_or_a_list(array, spelled):
    assert stage_of(array=array).array == spelled


def test_no_env_keeps_only_path_and_what_is_asked_for():
    job = job_of(no_env=True, env=["A=b=c"])
    assert (job.env, job.stages[0].env) == ({"PATH": os.environ["PATH"]}, {"A": "b=c"})


def test_a_variable_that_is_not_utf8_is_left_out_with_a_warning(monkeypatch):
    monkeypatch.setenv("LATIN", "caf\udce9")
    submission = prepare(["true"], {})
    assert "LATIN" not in submission.spec.env
    assert submission.warnings == ("the variable 'LATIN' is not UTF-8, so tasks do not get it",)


def test_each_submit_has_a_request_id_of_its_own_unless_given_one():
    assert prepare(["true"], {}).request_id != prepare(["true"], {}).request_id
    assert prepare(["true"], {"request_id": "nightly"}).request_id == "nightly"


def test_globs_are_expanded_in_order_and_a_files_own_name_is_not_a_glob(here):
    stage = stage_of(each_input=["gps/*.txt", "gps/[x].log", "gps/a.txt", "http://h/c?d=1"])
    local = [f"{here}/gps/{name}" for name in ("a.txt", "b.txt", "[x].log")]
    assert list(stage.each_input) == [*local, "http://h/c?d=1"]


def test_a_glob_in_a_url_is_expanded_by_its_storage():
    fsspec.filesystem("memory").pipe({"/globbed/1.gz": b"", "/globbed/2.txt": b""})
    assert stage_of(each_input="memory://globbed/*.gz").each_input == ("memory:///globbed/1.gz",)


def test_a_spec_inherits_nothing_but_takes_options():
    spec = JobSpec(stages=[StageSpec(command=["true"])])
    assert job_of(spec, cores=2) == JobSpec(stages=(StageSpec(command=["true"], millicores=2000),))


@pytest.mark.parametrize(
    ("work", "options", "cause"),
    [
        ("ls -l", {}, "shell='...'"),
        (None, {}, "one thing to run"),
        (["ls"], {"shell": "ls"}, "one thing to run"),
        (["caf\udce9"], {}, "in the command: expected UTF-8"),
        (["ls"], {"core": 2}, "did you mean 'cores'"),
        (["ls"], {"memory": "2"}, "memory: the size '2' has no unit"),
        (["ls"], {"estimate": -1}, "estimate: -1 seconds"),
        (["ls"], {"retries": 1.5}, "retries: expected a whole number"),
        (["ls"], {"resource": ["gpu"]}, "resource: expected NAME=VALUE"),
        (["ls"], {"array": []}, "array: the range of tasks is empty"),
        (["ls"], {"each_input": "*.csv"}, "each_input: nothing matches"),
        (["ls"], {"each_input": []}, "each_input: the list is empty"),
        (["ls"], {"cwd": "/", "scratch": True}, "either cwd or scratch"),
    ],
)
def test_a_bad_submit_is_refused_with_its_cause(work, options, cause):
    with pytest.raises(InvalidInput, match=re.escape(cause)):
        prepare(work, options)


def test_a_job_file_with_only_a_command_is_one_stage_named_for_the_file(here):
    job = job_of(job_file('command = "a | b"\nTime-Limit = "1h"', "nightly.toml"))
    assert job.name == "nightly"
    assert job.stages == (
        StageSpec(command=(*BASH, "a | b"), time_limit_seconds=3600, cwd=str(here)),
    )


PIPELINE = """
priority = 2
after = [4]
cores = 2
scratch = true
env = { A = "top", B = "top" }

[stage.map]
command = ["map"]
each_input = "gps/*.txt"
env = { B = "own" }

[stage.reduce]
command = ["reduce"]
after = "map"
cores = 8
cwd = "gps"
"""


def test_the_top_of_a_job_file_holds_defaults_for_its_stages(here):
    job = job_of(job_file(PIPELINE))
    first, second = job.stages
    assert (job.priority, job.after) == (2, (4,))
    assert (first.millicores, first.cwd, first.env) == (2000, None, {"A": "top", "B": "own"})
    assert (second.millicores, second.cwd, second.after) == (8000, f"{here}/gps", ("map",))


def test_flags_override_every_stage_of_a_job_file():
    job = job_of(job_file(PIPELINE), cores="1", priority="5", env=["B=flag"], array="1-3")
    assert job.priority == 5
    for stage in job.stages:
        assert (stage.millicores, stage.array, stage.each_input) == (1000, "1-3", ())
        assert stage.env == {"A": "top", "B": "flag"}


def test_paths_in_a_job_file_start_from_where_it_is_submitted(here):
    path = job_file('command = ["x"]\nstdout = "out"\neach_input = "gps/a.*"', "gps/job.toml")
    assert stage_of(path).stdout == f"{here}/out"
    with pytest.raises(InvalidInput, match="paths start from the folder where you submit"):
        job_of(job_file('command = ["x"]\neach_input = "a.*"', "gps/job.toml"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "command is missing"),
        ("[stage.a]\ncores = 1", "stage.a.command is missing"),
        ("[stage.a]\ncomand = 'x'", "'stage.a.comand'; did you mean 'command'?"),
        ("[stages.a]\ncommand = 'x'", "did you mean 'stage'?"),
        ("[stage]\ncommand = 'x'", "put it under [stage.NAME]"),
        ("[[stage]]\ncommand = 'x'", "like [stage.map]"),
        ("[stage.a]\ncommand = 'x'\npriority = 1", "is for the whole job"),
        ("command = 'x'\nestimate = 30", "estimate: the duration '30' has no unit"),
        ("command = 'x'\ncache = 'no'", "cache: expected true or false"),
        ("command = 'x'\ncores = 1\nCores = 2", "cores is set twice"),
        ("command = [['x']]", "command: expected text, not a list"),
        ("command = 'x'\n[stage.a]\nafter = 'b'\n[stage.b]\nafter = 'a'", "cycle"),
    ],
)
def test_a_bad_job_file_is_refused_by_name_with_its_cause(text, cause):
    with pytest.raises(InvalidInput, match=rf"^job\.toml: .*{re.escape(cause)}"):
        job_of(job_file(text))
