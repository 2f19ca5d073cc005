"""Sheets with sections, comments or row names, and those that only look so."""

import openpyxl
import pytest

from slacktide._submit.sheets import read_sheet
from slacktide.errors import InvalidInput
from slacktide.spec import Sheet

TABLE = "id,tissue\nm1,liver\nm2,lung\n"
TABS = TABLE.replace(",", "\t")
EXPECTED = Sheet(columns=("ID", "TISSUE"), rows=(("m1", "liver"), ("m2", "lung")))
HEADER = "[Header]\nFileFormatVersion,2\nRunName,mice\n\n[Reads]\n151\n\n"
SETTINGS = "[BCLConvert_Settings]\nAdapterRead1,CTGTCTCT\nAdapterRead2,AGATGTGT\n\n"
CLOUD = "\n[Cloud_Settings]\nGeneratedVersion,3\n\n[Cloud_Data]\nid,project,kit\nm1,p,k\nm2,p,k\n"


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "sheet.csv").write_text(text, encoding="utf-8")
        return read_sheet(tmp_path / "sheet.csv")

    return read


SAME = {
    "samples first": f"[Data]\n{TABLE}\n{SETTINGS}",
    "samples between sections": f"{HEADER}[BCLConvert_Data]\n{TABLE}{CLOUD}",
    "samples after adapters": f"{HEADER}{SETTINGS}[Data]\n{TABLE}",
    "samples far down": HEADER + "[Settings]\n" + "key,value\n" * 300 + f"[Data]\n{TABLE}",
    "padded sections": f"{HEADER}[Data]\n{TABLE}{CLOUD}".replace("\n", ",,\r\n"),
    "sections with semicolons": f"{HEADER}[data]\n{TABLE}{CLOUD}".replace(",", ";"),
    "an unused data section": f"{HEADER}[Data]\n{TABLE}[Other_Data]\nid,kit\n",
    "a row commented out": TABLE.replace("m2", "# m9,skin\nm2"),
    "a row commented out with a tab": TABS.replace("m2", "#\tm9\tskin\nm2"),
    "a comment with no space": TABLE + "#end\n",
    "a comment with many commas": TABLE + "# one, two, three, four\n",
    "a comment as wide as the header": "# typed in May, by hand\n" + TABLE,
    "a comment with an open quote": TABLE.replace("m2", '# tubes,"5 ml\nm2'),
    "a comment that a spreadsheet quoted": TABLE + '"# cold, dry",\n',
    "many comments": "## note; more\n" * 300 + TABLE,
    "a commented header with a note below": "# id\ttissue\n# note\nm1\tliver\nm2\tlung\n",
    "a header that starts with #": f"#{TABS}",
    "comments in column B": ',id,tissue\n,m1,liver\n,# m9,skin\n,# a,"5 ml\n,m2,lung\n',
    "sections in column B": ",[Header]\n,Date,May\n,[Data]\n,id,tissue\n,m1,liver\n,m2,lung\n",
    "joined files": "id,tissue\nm1,liver\n\ufeffid,tissue\nm2,lung\n",
    "spaces after quotes": '"id" , "tissue" \n"m1" , "liver"\nm2,lung\n',
    "R's row names that repeat a column": "id\ttissue\nm1\tm1\tliver\nm2\tm2\tlung\n",
    "R's row numbers": "id\ttissue\n1\tm1\tliver\n2\tm2\tlung\n",
    "R's quoted row names": '"id","tissue"\n"1","m1","liver"\n"2","m2","lung"\n',
    "R's defaults": '"id" "tissue"\n"1" "m1" "liver"\n"2" "m2" "lung"\n',
}


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_only_the_samples_become_rows(read, text):
    assert read(text) == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        "# to fetch\nrun\nA1\n# later, perhaps; or not\nA2\n",
        "run\n1\tA1\n2\tA2\n",
        "[Header]\nDate,May\n[Data]\nrun\nA1\nA2\n",
    ],
)
def test_a_sheet_of_one_column_may_have_comments_row_names_or_sections(read, text):
    assert read(text) == Sheet(columns=("RUN",), rows=(("A1",), ("A2",)))


def test_a_header_that_is_written_as_a_comment_names_the_columns(read):
    assert read("# x,y\n1,2\n3,4\n") == Sheet(columns=("X", "Y"), rows=(("1", "2"), ("3", "4")))


def test_quotes_keep_a_value_that_starts_like_a_comment(read):
    assert read('id,n\n"#1",a\n"#2",b\n').rows == (("#1", "a"), ("#2", "b"))


REFUSED = {
    r"sections '\[A_Data\]', '\[B_Data\]'": f"{HEADER}[A_Data]\n{TABLE}[B_Data]\n{TABLE}",
    r"sections '\[libraries\]', '\[samples\]'": f"[libraries]\n{TABLE}[samples]\n{TABLE}",
    "no row below the header in line 9": f"{HEADER}[Data]\nid,tissue\n{CLOUD}",
    "line 4 could be a comment or a row, '#m9'": TABS + "#m9\tskin\n",
    "line 3 could be a comment or a row, '#A2'": "run\nA1\n#A2\n",
    "line 1 could be the header, or a title": "#fetch\nrun\nA1\n",
    "line 1 could be the header, or a title above": "# mice, May\nid,dose/kg\nm1,5\n",
    "line 2 has 3 cells.* row names": "id\ttissue\nm1\tliver\tcold\nm2\tlung\twarm\n",
    "line 2 has 3 cells.* holds ','": "id,name\n1,Smith, J\n2,Doe, A\n",
    "line 2 has 2 cells.* holds ';'": "command\nls;\npwd\n",
    "'treated' looks like a value": "ant,treated\nbee,control\ncow,treated\n",
    "'ant.fq' looks like a value": "ant.fq\nbee.fq\n",
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_could_be_read_in_two_ways_is_refused_by_name(read, message):
    with pytest.raises(InvalidInput, match=message):
        read(REFUSED[message])


@pytest.mark.parametrize("separator", "\t,;|")
@pytest.mark.parametrize(
    "top",
    [
        "# sample,site of origin",
        "# sample,cond\n# note",
        "# note\n# sample,cond\n\n# more",
        "#,sample,cond",
        "# sample,cond\n# omega,gut",
        "#plate 3, rerun",
        "#omega,treated",
        "#omega,treated,twice",
        '"# omega","treated"',
    ],
)
@pytest.mark.parametrize("rows", ["alpha,gut\nbeta,skin\n", "sample,fastq\nalpha,a.fq\n"])
def test_a_marked_line_that_may_or_may_not_be_the_header_is_refused(read, top, rows, separator):
    with pytest.raises(InvalidInput, match=r"line [12] could be the header.* only its #"):
        read(f"{top}\n{rows}".replace(",", separator))


def test_a_commented_header_of_many_words_is_taken_if_values_follow(read):
    sheet = read("# sample\tsite of origin\n# note\nS1\tgut\nS2\tskin\n")
    assert sheet == Sheet(
        columns=("SAMPLE", "SITE_OF_ORIGIN"), rows=(("S1", "gut"), ("S2", "skin"))
    )


@pytest.mark.parametrize(
    "text",
    [
        ",id,n\n,a,x\n,#c,y\n",
        ",id,n\n0,a,x\n1,# c,y\n",
        'id,n\na,x\n"# c",y\n',
        '"id","n"\n"a","x"\n"# c","y"\n',
        '"id","n"\n"a","x"\n"#c","y"\n',
        '"","id","n"\n"","a","x"\n"","# c","y"\n',
        "id,rank,n\na,first,x\n,# c,y\n",
    ],
)
def test_a_row_that_may_be_commented_out_is_neither_run_nor_dropped(read, text):
    with pytest.raises(InvalidInput, match=r"line 3 could be a comment or a row, '# ?c'"):
        read(text)


def test_a_workbook_that_starts_in_column_b_has_comments_too(tmp_path):
    book = openpyxl.Workbook()
    for row in (("id", "tissue"), ("m1", "liver"), ("# m9", "skin"), ("m2", "lung")):
        book.active.append((None, *row))
    book.save(path := tmp_path / "sheet.xlsx")
    assert read_sheet(path) == EXPECTED
    book.active["B3"] = "#m9"
    book.save(path)
    with pytest.raises(InvalidInput, match="line 3 could be a comment or a row"):
        read_sheet(path)


@pytest.mark.parametrize(
    "text",
    [
        "id\tfile\n101\ta.fq\tredo\n102\tb.fq\tok\n",
        "id\tfile\n1\ta.fq\tredo\n3\tb.fq\tok\n",
        '"id","file"\n"a","a.fq","redo"\n"b","b.fq","ok"\n',
    ],
)
def test_rows_that_are_too_long_never_shift_their_columns(read, text):
    with pytest.raises(InvalidInput, match=r"line 2 has 3 cells.* row names.* left over"):
        read(text)
