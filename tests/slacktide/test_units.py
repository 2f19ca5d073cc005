import pytest
from hypothesis import given
from hypothesis import strategies as st

from slacktide._formats.units import (
    counted,
    format_cores,
    format_duration,
    format_size,
    parse_cores,
    parse_duration,
    parse_size,
)
from slacktide.errors import InvalidInput


@pytest.mark.parametrize("typed", ["2G", "2g", "2gb", "2 GiB", "2Gi", " 2.0 GB ", "2048M"])
def test_sizes_are_read_as_people_type_them(typed):
    assert parse_size(typed) == 2 * 2**30


@pytest.mark.parametrize(
    "typed", ["90m", "1h30m", "1:30:00", "1h 30min", "1.5 Hours", "5400s", "0-1:30:00"]
)
def test_durations_are_read_as_people_type_them(typed):
    assert parse_duration(typed) == 5400


@pytest.mark.parametrize(
    ("parse", "typed", "cause"),
    [
        (parse_size, "512", "write 512M or 512G"),
        (parse_size, "1,5G", "not a size"),
        (parse_size, "-1G", "not a size"),
        (parse_size, "9999P", "above the limit"),
        (parse_duration, "30", "write 30s or 30m"),
        (parse_duration, "1:30", "write 1h30m or 1m30s"),
        (parse_duration, "1h30", "not a duration"),
        (parse_duration, "3 months", "not a duration"),
        (parse_duration, "99999w", "above the limit"),
        (parse_cores, "nan", "not a number of cores"),
        (parse_cores, "-2", "not a number of cores"),
        (parse_cores, "2000000", "above the limit"),
    ],
)
def test_a_bad_or_ambiguous_amount_is_refused_with_its_cause(parse, typed, cause):
    with pytest.raises(InvalidInput, match=cause):
        parse(typed)


@given(st.text(alphabet="0123456789.:- smhdGgiBb,", max_size=12))
def test_any_text_is_either_read_or_refused(typed):
    for parse in (parse_size, parse_duration, parse_cores):
        try:
            amount = parse(typed)
        except InvalidInput:
            continue
        assert amount >= 0


@given(st.integers(0, 10**9))
def test_cores_survive_being_printed(millicores):
    assert parse_cores(format_cores(millicores)) == millicores


def test_amounts_are_printed_briefly():
    assert [format_size(size) for size in (12, 1536, 2**30)] == ["12 B", "1.5 KiB", "1 GiB"]
    assert [format_duration(s) for s in (0.26, 59.7, 5400, 90000)] == [
        "0.3s",
        "1m",
        "1h30m",
        "1d1h",
    ]
    assert [counted(1, "task"), counted(2000, "task")] == ["1 task", "2,000 tasks"]
