import time
from datetime import date, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slacktide._formats.dates import parse_span
from slacktide.errors import InvalidInput

NOW = datetime.fromisoformat("2026-04-10T12:00+02:00").timestamp()


@pytest.fixture(autouse=True)
def _in_berlin(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


SPANS = {
    ("2026-03-14", "2026-03-15"): [
        *("2026-03-14", " 2026/3/14 ", "20260314", "14.03.2026", "3/14/2026", "14-MAR-2026"),
        *("14 March 2026", "Mar 14th, 2026", date(2026, 3, 14)),
    ],
    ("2026-03-29", "2026-03-30"): ["2026-03-29"],
    ("2026-03-14T00:00Z", "2026-03-15T00:00Z"): ["2026-03-14 UTC"],
    ("2026-03-01", "2026-04-01"): ["2026-03", "March 2026", "03/2026", "last month"],
    ("2026-04-09", "2026-04-10"): ["Yesterday"],
    ("2026-03-14T15:00", "2026-03-14T15:00"): [
        *("2026-03-14 15:00", "2026-03-14T15:00:00", "2026-03-14 3pm", "14 Mar 2026, 3:00 PM"),
        *("2026-03-14T14:00Z", "2026-03-14 19:30+05:30", "2026-03-14 09:00 -0500"),
        datetime(2026, 3, 14, 15),
    ],
    ("2026-04-10T09:30", "2026-04-10T09:30"): ["9:30", "today 09:30", "2h30m", "150 minutes ago"],
    ("2026-04-10T12:00", "2026-04-10T12:00"): ["now"],
}


@pytest.mark.parametrize(("typed", "span"), [(t, s) for s, all_ in SPANS.items() for t in all_])
def test_a_date_is_read_as_people_type_it(typed, span):
    assert parse_span(typed, NOW) == tuple(datetime.fromisoformat(at).timestamp() for at in span)


@pytest.mark.parametrize(
    ("typed", "complaint"),
    [
        ("03/04/2026", "write 2026-03-04 or 2026-04-03"),
        ("1.2.26", "needs a year"),
        ("March 14", "needs a year"),
        ("2026-10-25 02:30", "the clocks change"),
        ("2026-03-29 02:30", "the clocks change"),
        *((text, "is not a date") for text in ("", "7", "2026-02-30", "soon", "2026-03 10:00")),
        (1.5, "is not a date"),
    ],
)
def test_an_ambiguous_or_impossible_date_is_refused(typed, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        parse_span(typed, NOW)


@given(st.lists(st.sampled_from([*"-/.:+ tz09²", "2026", "12", "mar", "pm", "d"])).map("".join))
def test_any_text_is_a_span_or_a_refusal(typed):
    try:
        start, end = parse_span(typed, NOW)
    except InvalidInput:
        return
    assert start <= end
