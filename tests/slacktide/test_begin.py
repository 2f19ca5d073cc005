from datetime import datetime, timedelta

import pytest

from slacktide._formats.begin import parse_begin, parse_slurm_begin, read_begin
from slacktide.errors import InvalidInput

NOW = datetime(2026, 6, 10, 13, 0)


def read(parse, text):
    return str(datetime.fromtimestamp(parse(text, NOW.timestamp())))


@pytest.mark.parametrize("parse", [parse_begin, parse_slurm_begin])
@pytest.mark.parametrize(
    ("text", "meant"),
    [
        *((text, "2026-06-10 15:00:00") for text in ("2h", "+2h", "in 2 hours", "now+2hours")),
        *((text, "2026-06-10 15:00:00") for text in ("now+7200", "15:00", "3 PM", "fika")),
        ("now", "2026-06-10 13:00:00"),
        ("now+1week", "2026-06-17 13:00:00"),
        ("noon", "2026-06-11 12:00:00"),
        ("08:30:15", "2026-06-11 08:30:15"),
        *((text, "2026-06-11 00:00:00") for text in ("midnight", "tomorrow", "2026-06-11")),
        *((text, "2026-06-11 08:00:00") for text in ("tomorrow 8am", "8:00 tomorrow")),
        *((text, "2026-06-11 08:00:00") for text in ("tomorrowT08:00", "2026-06-11T08:00")),
    ],
)
def test_a_time_to_begin_is_read_as_people_and_slurm_spell_it(parse, text, meant):
    assert read(parse, text) == meant


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        *((text, "2026-07-04 00:00:00") for text in ("0704", "070426", "07/04", "07.04.26")),
        ("03/04", "2027-03-04 00:00:00"),
        # As Slurm 22.05's own parser reads them.
        *((text, "2026-07-04 16:30:00") for text in ("07/04/26-16:30", "16:30 07/04/26")),
        *((text, "2026-07-04 12:00:00") for text in ("7/4-noon", "2026-07-04-12:00")),
        ("06/10-14:00", "2026-06-10 14:00:00"),
        ("06/10-12:00", "2027-06-10 12:00:00"),
        ("now-1hour", "2026-06-10 12:00:00"),
        (f"uts{NOW.timestamp():.0f}", "2026-06-10 13:00:00"),
    ],
)
def test_slurm_has_spellings_of_its_own_with_the_month_first(text, meant):
    assert read(parse_slurm_begin, text) == meant


@pytest.mark.parametrize("text", ["", "soon", "8", "25:00", "-2h", "2h ago", "03/04/2027", "0704"])
def test_a_time_that_is_unclear_is_refused(text):
    with pytest.raises(InvalidInput, match=r"not a time to begin|could mean two days"):
        read(parse_begin, text)


def test_python_may_give_a_datetime_or_a_timedelta():
    assert read_begin(NOW) == NOW.timestamp()
    before = datetime.now().timestamp()
    assert before + 3600 <= read_begin(timedelta(hours=1)) <= datetime.now().timestamp() + 3600
