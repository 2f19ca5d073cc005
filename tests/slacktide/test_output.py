import json

import pytest
import structlog

from slacktide._cli.output import Column, print_json, print_table
from slacktide._host.logging import configure_logging
from slacktide.errors import NotFound
from slacktide.results import Amount

COLUMNS = [
    Column("NAME", lambda row: row[0]),
    Column("N", lambda row: row[1], right=True),
    Column("NOTE", lambda row: None, optional=True),
]


def test_a_table_is_aligned_and_leaves_out_empty_optional_columns(capsys):
    print_table(COLUMNS, [("\u6f6e\u6c50\u8868", 5), ("", 100)])
    lines = ["NAME      N", "\u6f6e\u6c50\u8868    5", "-       100"]
    assert capsys.readouterr().out.splitlines() == lines


def test_text_in_a_table_stays_text_and_is_never_cut(capsys):
    print_table(COLUMNS, [("[red]\x1b[2J\n" + "x" * 500, 1)])
    assert capsys.readouterr().out.splitlines()[1] == "[red]\\x1b[2J\\n" + "x" * 500 + "  1"


def test_json_is_one_document_even_when_streamed(capsys):
    amounts = (Amount(cores=n, memory_bytes=0, resources={}) for n in range(5000))
    print_json({"id": 7, "amounts": amounts, "none": iter(())})
    document = json.loads(capsys.readouterr().out)
    assert [amount["cores"] for amount in document["amounts"]] == list(range(5000))
    assert (document["id"], document["none"]) == (7, [])


def test_a_refusal_leaves_no_half_document(capsys):
    def refused():
        raise NotFound("no such stage")
        yield

    with pytest.raises(NotFound):
        print_json({"tasks": refused()})
    assert capsys.readouterr().out == ""


def test_a_log_event_is_one_line_with_no_local_variables(capsys, monkeypatch):
    # It would replace pytest's hooks, and hide the failed threads of later tests.
    monkeypatch.setattr("slacktide._host.logging._take_in_the_rest", lambda: None)
    configure_logging()
    token = "hunter" + "2"
    try:
        raise ValueError(len(token))
    except ValueError:
        structlog.get_logger().exception("failed", name="a\nlevel=info \x1b[2J")
    finally:
        structlog.reset_defaults()
    (line,) = capsys.readouterr().err.splitlines()
    assert "level=error event=failed" in line
    assert "ValueError: 7" in line
    assert "\x1b" not in line
    assert token not in line
