"""Sample sheets, from a file or from Python to the stages of a job."""

import csv
import io
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slacktide._formats.job_rules import check_job
from slacktide._rpc.specs import job_from_wire, job_to_wire
from slacktide._submit.prepare import prepare
from slacktide._submit.sheets import MAX_SHEET_BYTES, parse_sheet, read_sheet
from slacktide.errors import InvalidInput
from slacktide.spec import JobSpec, Sheet, StageSpec

CLEAN = "sample,read_1,dose\n007,a.fq,1\nS2,b.fq,\n"
EXPECTED = Sheet(
    columns=("SAMPLE", "READ_1", "DOSE"), rows=(("007", "a.fq", "1"), ("S2", "b.fq", ""))
)
PIPELINE = """
[stage.index]
command = "index"
[stage.trim]
command = "trim"
{trim}
[stage.align]
after = "index"
after_each = "trim"
command = 'align "$SLACKTIDE_ROW_SAMPLE"'
[stage.joint]
after = "align"
command = "joint"
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(content, name="sheet.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(name)


def workbook():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")
    return content.getvalue()


SAME = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "doubled line ends": CLEAN.replace("\n", "\r\r\n"),
    "sep line": "sep=:\r\n" + CLEAN.replace(",", ":"),
    "empty rows": "\n,,\n" + CLEAN.replace("\n", "\n , ,\n\n"),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "title": "Samples\n" + CLEAN,
    "padded title": "Samples of May,,\n,,\n" + CLEAN,
    "title with a comma": "Samples, May\n\n" + CLEAN,
    "title with commas over semicolons": "Run 5, plate 2, May\n" + CLEAN.replace(",", ";"),
    "sections": "[Header],,\nDate,May,\nKit,v2,\n[Data],,\n" + CLEAN,
    "comments": "# made by hand, in May\n" + CLEAN + "# the end\n",
    "header case and spaces": CLEAN.replace("sample,read_1,dose", "#Sample , Read 1,DÓSE"),
    "spaces": CLEAN.replace(",", " , "),
    "short row": CLEAN.removesuffix(",\n"),
    "repeated header": CLEAN.replace("S2", "sample,read_1,dose\nS2"),
    "a data frame's index": ",sample,read_1,dose\n0,007,a.fq,1\n1,S2,b.fq,\n",
    "pasted from Markdown": f"```csv\n{CLEAN}```\n",
}


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_a_sheet_as_people_save_it_equals_the_clean_one(text):
    assert read_sheet(saved(text)) == EXPECTED


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("Sample name\nfirst one\n\n007\n", [("first one",), ("007",)]),
        ("sample,,\n,,\na,,\nb,,\n", [("a",), ("b",)]),
        ('name\n"Smith, J"\n"a;b"\n', [("Smith, J",), ("a;b",)]),
        ("sep=;\nname\nSmith, J\n", [("Smith, J",)]),
        ("dose;note\n1,5;a, b\n2,5;c, d\n", [("1,5", "a, b"), ("2,5", "c, d")]),
        ('colour,size\n"#f00",5" disk\n=1+1,"a\r\nb"\n', [("#f00", '5" disk'), ("=1+1", "a\nb")]),
    ],
)
def test_values_stay_text(text, rows):
    assert list(read_sheet(saved(text)).rows) == rows


REFUSED = {
    "it is empty": "\n,,\n",
    "no row below the header in line 1": "a,b\n",
    "'id' and 'id' would both be SLACKTIDE_ROW_ID": "id,id\nx,y\n",
    "'Read 1' and 'read-1' would both be": "Read 1,read-1\nx,y\n",
    "'样本' cannot name a variable": "样本,b\nx,y\n",
    "line 4 has 4 cells, but the header in line 1 has 3": CLEAN + "S3,c,d.fq,2\n",
    "line 2 has 3 cells, but the header in line 1 has 2": "a,b\nx,y,z\nu,v,w\n",
    "line 2 has a value in column 2": "a,,c\nx,y,z\n",
    "line 4 has a quote that is not closed": CLEAN + 'S3,"c.fq,2\nS4,d.fq,2\n',
    "line 1 has a quote": '"a,b\nx,y\n',
    "'S1' looks like a value": "S1,control\nS2,treated\n",
    "'/data/a' looks like a value": "/data/a\n/data/b\n",
    "line 1 could be the header, or a title": "My samples\n\nsample\na\n",
    "line 1 has one cell and line 2 has 2": "name\nSmith, J\nDoe, A\n",
    "line 1 has one cell and line 3 has 2": "Sample name\na\nb,c\nd\n",
    "line 4 could be a note or a row": CLEAN + "S3;c.fq;2\n",
    "line 5 could be a note or a row": CLEAN + ",,\nExported in May,,\n",
    "line 4, 'Total', looks like a sum": CLEAN + "Total,,1\n",
    "if it holds units": CLEAN.replace("dose\n", "dose\n,,mg\n"),
    "separated by ',' or by ';'": "a,b;c\nx,y;z\n",
    "a damaged workbook": workbook(),
    "not UTF-8 text": "sample\nZoë\n".encode("cp1252"),
    "not UTF-8 text: save it as": CLEAN.encode("utf-16"),
    "a NUL character": CLEAN.encode("utf-16-le"),
    "limit of 8 MiB": b"x" * (MAX_SHEET_BYTES + 1),
    "limit of 2,000,000 lines": "\n" * 2_000_001,
    "limit of 100,000 rows": "a\n" + "x\n" * 100_001,
    "1,000 columns": "a," * 1001 + "\nx\n",
    "row 1 of the sheet is above the limit of 64 KiB": "a\n" + "x" * 70_000,
    "line 2 is over the limit of 131,072 characters": "a\n" + "x" * 200_000,
}


@pytest.mark.parametrize("message", REFUSED)
def test_an_unclear_or_oversized_sheet_is_refused_with_the_cause(message):
    with pytest.raises(InvalidInput, match=f"^sheet.csv: .*{message}"):
        read_sheet(saved(REFUSED[message]))


AWKWARD = st.text(",;\t|\"' \n#$0aé", max_size=6)


@settings(max_examples=150)
@given(
    st.lists(st.tuples(AWKWARD, AWKWARD), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([[], [["Samples of May"]], [["Run 5, plate 2", "", ""], []]]),
)
def test_what_a_spreadsheet_writes_is_read_back(values, separator, ending, title):
    rows = tuple((f"S{number}", *pair) for number, pair in enumerate(values))
    rows = tuple(tuple(f"<{cell}>" for cell in row) for row in rows)
    writer = csv.writer(text := io.StringIO(), delimiter=separator, lineterminator=ending)
    writer.writerows([*title, ("id", "a", "b"), *rows])
    assert parse_sheet(text.getvalue()) == Sheet(columns=("ID", "A", "B"), rows=rows)


@settings(max_examples=300)
@given(st.text(',;\t" \r\n#ab1', max_size=30))
def test_any_text_gives_a_full_table_or_a_refusal(text):
    with suppress(InvalidInput):
        sheet = parse_sheet(text)
        assert {len(row) for row in sheet.rows} == {len(sheet.columns)}


def test_python_takes_a_dict_for_each_row_and_the_server_gets_the_same_sheet():
    rows = [
        {"Sample": "007", "read 1": Path("a.fq"), "dose": 1},
        {"Sample": "S2", "read 1": "b.fq"},
    ]
    spec = job_from_wire(job_to_wire(prepare(["true"], {"each_row": rows}).spec))
    assert spec.stages[0].each_row == EXPECTED


@pytest.mark.parametrize(
    ("columns", "rows", "message"),
    [
        (["A"], [], "at least one"),
        (["A=B"], [["x"]], "different names"),
        (["A", "A"], [["x", "y"]], "different names"),
        (["A"], [["x", "y"]], "one cell for each column"),
        (["A"], [["\0"]], "NUL"),
    ],
)
def test_the_server_checks_a_sheet_too(columns, rows, message):
    stage = StageSpec(command=["true"], each_row=Sheet(columns=columns, rows=rows))
    with pytest.raises(InvalidInput, match=message):
        check_job(job_from_wire(job_to_wire(JobSpec(stages=[stage]))))


@pytest.mark.parametrize(
    ("top", "trim", "flags"),
    [
        ("", "each_row = 'sheet.csv'", {}),
        ("each_row = 'sheet.csv'", "", {}),
        ("", "", {"each_row": "sheet.csv"}),
        ("", "each_row = 'gone.csv'", {"each_row": "sheet.csv"}),
    ],
)
def test_a_sheet_goes_to_the_chain_and_not_to_the_joint_steps(top, trim, flags):
    saved(CLEAN)
    spec = prepare(saved(top + PIPELINE.format(trim=trim), "job.toml"), flags).spec
    assert [(stage.each_row, stage.array) for stage in check_job(spec)] == [
        (None, None),
        (EXPECTED, None),
        (None, "1-2"),
        (None, None),
    ]


def test_a_mistyped_column_is_refused_unless_the_command_allows_for_its_absence():
    saved("name\nx\n")
    job = saved(PIPELINE.format(trim="each_row = 'sheet.csv'"), "job.toml")
    with pytest.raises(InvalidInput, match=r"align uses \$SLACKTIDE_ROW_SAMPLE, but .* are NAME"):
        prepare(job, {})
    assert prepare(None, {"shell": "echo ${SLACKTIDE_ROW_X:-0}", "each_row": "sheet.csv"})


def test_a_stage_that_uses_a_row_but_is_not_paired_is_refused():
    saved(CLEAN)
    text = PIPELINE.format(trim="each_row = 'sheet.csv'").replace('after_each = "trim"', "")
    with pytest.raises(InvalidInput, match=r"stage align uses .*, but it has no rows"):
        prepare(saved(text, "job.toml"), {})
