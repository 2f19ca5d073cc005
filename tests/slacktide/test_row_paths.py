import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slacktide._formats.job_rules import check_job
from slacktide._formats.output_files import output_path
from slacktide.errors import InvalidInput
from slacktide.spec import JobSpec, Sheet, StageSpec

CELLS = st.lists(st.sampled_from([".", "/", "a", "\n", "{", "}", "{job}"]), max_size=5).map("".join)


def path(pattern, a, b=""):
    row = {"SLACKTIDE_ROW_A": a, "SLACKTIDE_ROW_B": b}
    return output_path(pattern, job=7, stage="s", task=1, attempt=1, node="n", variables=row)


@given(CELLS, CELLS)
def test_no_cell_adds_a_folder_to_a_path_or_leaves_one(a, b):
    made = path("/out/{row.a}/.{row.b}/{row.a}{row.b}/log", a, b)
    assert os.path.normpath(made) == made
    assert made.count("/") == 5


def test_a_cell_that_looks_like_a_placeholder_stays_text():
    assert path("/{job}/{row.A}", "{job} é") == "/7/{job} é"


@pytest.mark.parametrize(
    ("stdout", "fault"),
    [
        ("/{row.dose}", "rows 1 and 2 would overwrite"),
        ("/{row.name}", "rows 1 and 2 would overwrite"),
        ("/{row.nmae}", "columns are NAME, DOSE"),
    ],
)
def test_paths_that_would_clash_or_name_no_column_are_refused(stdout, fault):
    sheet = Sheet(columns=("NAME", "DOSE"), rows=[("a/b", "1"), ("a_b", "1")])
    with pytest.raises(InvalidInput, match=fault):
        check_job(JobSpec(stages=[StageSpec(command=["true"], each_row=sheet, stdout=stdout)]))


def test_one_rows_output_and_anothers_errors_may_not_share_a_file():
    sheet = Sheet(columns=("A", "B"), rows=[("x", "y"), ("y", "z")])
    stage = StageSpec(command=["true"], each_row=sheet, stdout="/{row.a}", stderr="/{row.b}")
    with pytest.raises(InvalidInput, match="rows 2 and 1 would overwrite"):
        check_job(JobSpec(stages=[stage]))


def test_two_stages_may_not_reach_one_file_by_different_columns():
    sheet = Sheet(columns=("A", "B"), rows=[("x", "x")])
    first = StageSpec(name="a", command=["true"], each_row=sheet, stdout="/{row.a}")
    second = StageSpec(name="b", command=["true"], after_each=["a"], stdout="/{row.b}")
    with pytest.raises(InvalidInput, match="stages 'a' and 'b' would overwrite"):
        check_job(JobSpec(stages=[first, second]))
