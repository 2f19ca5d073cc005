"""Workbooks, as sheets and as traces."""

import subprocess
import sys
import zipfile
from datetime import date, datetime, time, timedelta

import openpyxl
import pytest

from slacktide._submit.sheets import read_sheet
from slacktide.errors import InvalidInput
from slacktide.spec import Sheet
from slacktide_simulator.readers.capacity import read_capacity
from slacktide_simulator.readers.workload import read_workload
from slacktide_simulator.traces import Step

ROWS = [["id", "tissue"], ["m1", "liver"], ["m2", "lung"]]
EXPECTED = Sheet(columns=("ID", "TISSUE"), rows=(("m1", "liver"), ("m2", "lung")))


def worksheet(rows=ROWS):
    sheet = openpyxl.Workbook().active
    for row in rows:
        sheet.append(row)
    return sheet


@pytest.fixture
def saved(tmp_path):
    def saved(sheet, *edits):
        """The edits are of the XML, for what the library cannot write."""
        sheet.parent.save(path := tmp_path / "book.xlsx")
        with zipfile.ZipFile(path) as archive:
            parts = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, xml in parts.items():
                for old, new in edits:
                    xml = xml.replace(old, new)
                archive.writestr(name, xml)
        return path

    return saved


def one_cell(value, style="General"):
    sheet = worksheet([["id", "value"], ["m1", value]])
    sheet["B2"].number_format = style
    return sheet


@pytest.mark.parametrize(
    ("value", "style", "shown"),
    [
        ("007", "General", "007"),
        ("1e5", "@", "1e5"),
        (7, "000", "007"),
        (7, '"S"000', "S007"),
        (7.0, "General", "7"),
        (0.1 + 0.2, "General", "0.3"),
        (123456789012345, "General", "123456789012345"),
        (100000, "0.00E+00", "1.00E+05"),
        (0.125, "0.00", "0.13"),
        (1.5, "0.0##", "1.5"),
        (-1234.5, "#,##0.00_);[Red](#,##0.00)", "-1234.50"),
        (0.12, "0%", "12%"),
        (5, "0.00\\ [$€-407]", "5.00 €"),
        (True, "General", "TRUE"),
        (date(2026, 3, 2), "mm-dd-yy", "2026-03-02"),
        (datetime(2026, 3, 2, 9, 30), "m/d/yy h:mm", "2026-03-02 09:30:00"),
        (time(9, 30), "h:mm", "09:30:00"),
        (timedelta(hours=26, seconds=5), "[h]:mm:ss", "26:00:05"),
    ],
)
def test_a_cell_arrives_as_it_is_shown(saved, value, style, shown):
    assert read_sheet(saved(one_cell(value, style))).rows == (("m1", shown),)


@pytest.mark.parametrize(
    ("value", "style", "message"),
    [
        ("#N/A", "General", "holds the error '#N/A'"),
        ("=1+1", "General", "has a formula with no result"),
        (date(2026, 9, 2), "d-mmm", "shows part of the date 2026-09-02"),
        (12345678901234567890, "General", "has more digits than a workbook keeps"),
        (0.5, "# ?/?", "has the number format"),
    ],
)
def test_a_cell_whose_value_is_in_doubt_is_refused_by_name(saved, value, style, message):
    with pytest.raises(InvalidInput, match=f"the cell B2 {message}"):
        read_sheet(saved(one_cell(value, style)))


def test_a_formula_gives_its_saved_result_unless_that_is_a_placeholder(saved):
    result, computed = (b"</f><v />", b"</f><v>2</v>"), (b'fullCalcOnLoad="1"', b"")
    assert read_sheet(saved(one_cell("=1+1"), result, computed)).rows == (("m1", "2"),)
    with pytest.raises(InvalidInput, match="formula with no result"):
        read_sheet(saved(one_cell("=1+1"), result))


def test_a_merged_title_and_margins_are_left_out(saved):
    sheet = worksheet([[], [None, "Mice of May"], [], *([None, *row] for row in ROWS)])
    sheet.merge_cells("B2:C3")
    assert read_sheet(saved(sheet)) == EXPECTED


def test_a_value_merged_down_holds_for_each_row_and_one_merged_across_is_refused(saved):
    down, across = worksheet(), worksheet()
    down.merge_cells("B2:B3")
    across.merge_cells("A3:B3")
    assert read_sheet(saved(down)).rows == (("m1", "liver"), ("m2", "liver"))
    with pytest.raises(InvalidInput, match="the cells A3:B3 are merged"):
        read_sheet(saved(across))


def test_a_hidden_row_is_refused_by_name(saved):
    (sheet := worksheet()).row_dimensions[3].hidden = True
    with pytest.raises(InvalidInput, match="line 3 is hidden"):
        read_sheet(saved(sheet))


def test_the_table_is_on_the_one_visible_worksheet_that_is_not_notes(saved):
    book = (sheet := worksheet()).parent
    book.create_sheet("Empty", 0)
    book.create_sheet("Read me", 0).append(["Fill in one row for each mouse."])
    (old := book.create_sheet("April")).append(["id"])
    with pytest.raises(InvalidInput, match="worksheets 'Sheet', 'April'"):
        read_sheet(saved(sheet))
    old.sheet_state = "hidden"
    assert read_sheet(saved(sheet)) == EXPECTED


def test_rows_beyond_the_size_that_a_worksheet_declares_are_read(saved):
    assert read_sheet(saved(worksheet(), (b'ref="A1:B3"', b'ref="A1:A2"'))) == EXPECTED


def test_a_workbook_may_have_sections_and_comments(saved):
    rows = [["[Header]"], ["Date", "#REF!"], ["[Data]"], *ROWS, ["# m9", "skin"], ["[Reads]"], [76]]
    assert read_sheet(saved(worksheet(rows))) == EXPECTED


@pytest.mark.parametrize(
    ("filler", "times", "limit"),
    [
        (b" ", 2**26, "64 MiB unpacked"),
        (b"<c/>", 5_000_001, "1,000,000 cells"),
        (b"<c><v>1</v></c>", 1_000_001, "1,000,000 cells"),
        (b'<row><c r="XFD9"><v>1</v></c></row>', 1000, "8 MiB of text"),
    ],
)
def test_a_small_file_that_holds_a_huge_workbook_is_refused(saved, filler, times, limit):
    path = saved(worksheet(), (b"</sheetData>", filler * times + b"</sheetData>"))
    with pytest.raises(InvalidInput, match=f"above the limit of {limit}"):
        read_sheet(path)


def test_traces_may_be_workbooks(saved):
    nodes = worksheet([["Our nodes"], ["Time", "Node", "Cores"], [timedelta(hours=1), "a", 1.5]])
    assert read_capacity(saved(nodes)).nodes == {"a": [Step(3600, 1500)]}
    jobs = worksheet([["job", "submit", "cores", "estimate", "duration"], [1, 0, 2, None, 9.5]])
    (job,) = read_workload(saved(jobs)).jobs
    assert (job.id, job.stages[0].millicores, job.stages[0].durations) == ("1", 2000, [9.5])


def test_a_sheet_of_text_does_not_load_the_library(tmp_path):
    (tmp_path / "a.csv").write_text("id\nm1\n")
    script = "import sys, slacktide._submit.sheets as s; s.read_sheet('a.csv'); print(*sys.modules)"
    assert b"openpyxl" not in subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
