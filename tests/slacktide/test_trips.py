import math

import pytest

from slacktide._demo import trips

# Due north, a hundredth of a degree a minute, out of order. The last three steps do not count:
# one takes no time, one is too fast, and one comes after a long gap.
ROWS = [
    ("37.01", "-122.5", "0", "1211000060"),
    ("37.00", "-122.5", "0", "1211000000"),
    ("37.02", "-122.5", "1", "1211000120"),
    ("37.02", "-122.5", "1", "1211000120"),
    ("38.00", "-122.5", "1", "1211000180"),
    ("38.01", "-122.5", "1", "1211000481"),
]


def lines(separator, rows=ROWS, end="\n"):
    return "".join(separator.join(row) + end for row in rows)


def measured(tmp_path, content):
    log = tmp_path / "cab.txt"
    log.write_bytes(content if isinstance(content, bytes) else content.encode())
    return trips.measure(trips.read_fixes(log))


@pytest.mark.parametrize(
    "content",
    [
        lines(" "),
        "\ufeff" + lines("\t", end="\r\n\r\n"),
        "Cab 12, May 2008\n\nLatitude,Longitude,Occupied,Time\n" + lines(",") + ",,,\n",
        lines(";").replace(".", ","),
        "time, occupied, lng, lat\n" + lines(", ", [row[::-1] for row in ROWS]),
        lines(",", [[f'"{field}"' for field in row] for row in ROWS]),
    ],
    ids=["plain", "windows", "titled", "european", "reordered", "quoted"],
)
def test_a_log_gives_the_same_result_however_it_was_saved(tmp_path, content):
    assert measured(tmp_path, content) == pytest.approx((math.radians(0.02) * 6371, 120))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "has no GPS fix"),
        (lines(" ") + "37.0 -122.5\n", "line 7: expected `latitude longitude"),
        ("n/a -122.5 0 1211000000\n" + lines(" "), "line 1: expected"),
        ("#N/A -122.5 0 1211000000\n" + lines(" "), "line 1: expected"),
        ("-122.5 37.0 0 1211000000\n", "not a latitude and then a longitude"),
        ("37.0 -122.5 0 1211000000000\n", "not a time in Unix seconds"),
        (lines(" ").encode("utf-16"), "not UTF-8"),
        ("1" * 5000, "longer than the limit"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_bad_log_is_refused_with_its_cause(tmp_path, content, cause):
    with pytest.raises(trips.BadLog, match=cause):
        measured(tmp_path, content)
