import pytest
from hypothesis import given
from hypothesis import strategies as st

from slacktide._formats.indices import MAX_RANGES, Indices, parse_array, parse_selection
from slacktide.errors import InvalidInput

ranges = st.builds(
    lambda start, length, step: range(start, start + length, step),
    st.integers(0, 60),
    st.integers(1, 30),
    st.integers(1, 5),
)
range_lists = st.lists(ranges, min_size=1, max_size=5)


def spelled(runs):
    return ",".join(f"{run[0]}-{run[-1]}:{run.step}" for run in runs)


@pytest.mark.parametrize(
    ("typed", "indices", "limit"),
    [
        ("1,3,5-9", [1, 3, 5, 6, 7, 8, 9], None),
        ("0-99:25", [0, 25, 50, 75], None),
        ("1-3%2", [1, 2, 3], 2),
        ("[3, 1 - 2, 2,]", [1, 2, 3], None),
    ],
)
def test_arrays_are_read_as_slurm_spells_them(typed, indices, limit):
    parsed, most = parse_array(typed)
    assert (list(parsed), most) == (indices, limit)


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("9-1", "write 1-9"),
        ("1-9:0", "step of 0"),
        ("1-9%0", "how many tasks may run at once"),
        ("1..9", "not a range"),
        ("", "not a range"),
        ("1-99999999999", "above the limit"),
        ("1," * MAX_RANGES + "1", "more than the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_array_is_refused_with_its_cause(typed, cause):
    with pytest.raises(InvalidInput, match=cause):
        parse_array(typed)


def test_a_million_indices_are_one_range():
    assert parse_array("1-1000000")[0].runs == [range(1, 1_000_001)]


@given(range_lists)
def test_an_array_is_the_sorted_union_of_its_ranges(runs):
    indices = parse_array(spelled(runs))[0]
    expected = sorted(set().union(*runs))
    assert list(indices) == expected
    assert len(indices) == len(expected)
    assert [index for index in range(100) if index in indices] == expected
    assert list(parse_array(indices.describe(most_ranges=100))[0]) == expected


@given(range_lists, range_lists)
def test_cutting_a_selection_out_and_putting_it_back_loses_nothing(runs, picks):
    indices, everything = parse_array(spelled(runs))[0], set().union(*runs)
    taken = indices.cut(parse_selection(spelled(picks)).runs)
    assert list(taken) == sorted(everything & set().union(*picks))
    assert list(indices) == sorted(everything - set(taken))
    indices.add(taken)
    assert [indices.pop_first() for _ in everything] == sorted(everything)
    assert not indices


def test_a_long_list_is_described_in_part():
    assert Indices.of([1, 2, 3, 7, 9, 11]).describe(most_ranges=2) == "1-3,7,..."
