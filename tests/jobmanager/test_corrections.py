import pytest

from slacktide.errors import InvalidInput
from slacktide.spec import Sheet
from slacktide_jobmanager.corrections import match_rows

SAMPLES = "a,1 b,x c,3 d,y"
SWEEP = "1,1 1,x 2,1 2,x"


def match(old, fixed, retried=(2, 4), columns="NAME,DOSE"):
    def sheet(text, names):
        return Sheet(columns=names.split(","), rows=[row.split(",") for row in text.split()])

    found = match_rows(sheet(old, "NAME,DOSE"), sheet(fixed, columns), retried)
    return {index: ",".join(found[index]) for index in retried if index in found}


@pytest.mark.parametrize("fixed", ["a,1 b,2 c,3 d,4", "d,4 c,3 b,2 a,1", "d,4 b,2", "b,2 a,9 d,4"])
def test_rows_are_matched_by_name_however_they_were_sorted_or_thinned(fixed):
    assert match(SAMPLES, fixed) == {2: "b,2", 4: "d,4"}


def test_columns_may_come_in_another_order():
    assert match(SAMPLES, "2,b", columns="DOSE,NAME") == {2: "b,2"}


def test_rows_with_no_name_or_a_corrected_one_are_matched_by_their_place():
    assert match(SWEEP, "1,1 1,2 2,1 2,2") == {2: "1,2", 4: "2,2"}
    assert match(SAMPLES, "a,1 B,2 c,3 D,4") == {2: "B,2", 4: "D,4"}


def test_a_lone_row_goes_to_the_lone_task_that_is_retried():
    assert match(SWEEP, "2,2", retried=[4]) == {4: "2,2"}


@pytest.mark.parametrize(
    ("old", "fixed", "fault"),
    [
        (SWEEP, "1,2 2,2", "row 1 .* matches no task for certain"),
        (SWEEP, "2,1 2,2 1,1 1,2", "matches no task for certain"),
        (SAMPLES, "a,1 b,2 c,3 d,4 e,5", "row 5 .* matches no task"),
        (SAMPLES, "b,x b,2", "two rows have 'b' in column NAME"),
    ],
)
def test_a_row_that_could_be_for_several_tasks_or_none_is_refused(old, fixed, fault):
    with pytest.raises(InvalidInput, match=fault):
        match(old, fixed)


@pytest.mark.parametrize(
    ("old", "fixed"), [("a,10 a,2O b,30 b,40", "a,30"), ("10,a 2O,b 30,c", "30,b")]
)
def test_a_cell_corrected_to_another_rows_value_does_not_go_to_that_rows_task(old, fixed):
    with pytest.raises(InvalidInput, match=r"could be for task 2 or 3: .* --task"):
        match(old, fixed, retried=[2, 3])


def test_the_only_task_that_is_retried_takes_a_value_that_another_row_has():
    assert match("a,10 a,2O b,30 b,40", "a,30", retried=[2]) == {2: "a,30"}


def test_a_sheet_with_other_columns_is_refused():
    with pytest.raises(InvalidInput, match="lacks the column DOSE"):
        match(SAMPLES, "b,2", columns="NAME,DOSIS")
