"""Tables that can be misread, and one meaning for a file, as a table and as the input of shards."""

import csv
import gzip
import io

import pytest
from subjects.shards import shards_of

from outlast.base.errors import OutlastError
from outlast.recipe.expand.table import read_table


def table_of(folder, name, data, **keys):
    (folder / name).write_bytes(data)
    return read_table(str(folder / name), [], keys=keys)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("s.csv", b'"","tissue"\n"S1","liver"\n"S2","lung"\n', "s.csv:1: column 1 has no name"),
        ("s.tsv", b'n\ttitle\n1\t"Best ever\n2\tFine\n3\tA 27"\n4\tDull\n', "s.tsv:2: a quote here joins lines"),
        ("s.csv", b"id,a,b\n1,x,y\n[Cloud_Settings],,\nversion,3,\n", r"s.csv:3: \[Cloud_Settings\] begins another"),
        ("s.json", b'[{"a": 1}, {"a": 2}]', "s.json:1: this is one JSON document"),
        ("s.json", b'[\n  {"a": 1},\n  {"a": 2}\n]', "s.json:1: this is one JSON document"),
        ("s.csv", b"a,b\n1," + b"x" * 140_000, "s.csv:2: a value holds a NUL or over 25,000 characters"),
    ],
    ids=["R", "quote", "section", "array", "indented", "cell"],
)
def test_the_cause_is_named(tmp_path, name, data, message):
    with pytest.raises(OutlastError, match=message):
        table_of(tmp_path, name, data)


def test_a_table_may_be_compressed(tmp_path):
    assert table_of(tmp_path, "s.csv.gz", gzip.compress(b"a\n1\n")) == [{"a": "1"}]


@pytest.mark.parametrize(
    ("text", "line", "what"),
    [
        ("id,n\na,1\nb,2\nTotal,3\n", 4, "a total"),
        ("id,n\na,1\nSubtotal,1\nb,2\n", 3, "a total"),
        ("id,n\na,1\nb,2\n,3\n", 4, "a total"),
        ("id,n\na,1\nTotal,1\nb,2\n", 3, "a total"),
        ("id,n\n,mg\na,1\nb,2\n", 2, "units"),
        ("id,n\n-,[mg/kg]\na,1\nb,2\n", 2, "units"),
    ],
)
def test_a_row_that_may_be_no_data_is_refused_until_a_key_answers(tmp_path, text, line, what):
    with pytest.raises(OutlastError, match=f"s.csv:{line}: this row looks like {what}.*odd_rows: drop"):
        table_of(tmp_path, "s.csv", text.encode())
    assert table_of(tmp_path, "s.csv", text.encode(), odd_rows="drop") == [{"id": "a", "n": "1"}, {"id": "b", "n": "2"}]
    assert len(table_of(tmp_path, "s.csv", text.encode(), odd_rows="keep")) == 3


@pytest.mark.parametrize(
    ("values", "with_points"),
    [
        (["1", "0,5", ""], ["1", "0.5", ""]),
        (["1,5E-03", "n/a"], ["1.5E-03", "n/a"]),
        (["-1.234,5"], ["-1234.5"]),
        (["1,5", "<0,1", ",5", "2,5 mg", "see a, b"], ["1.5", "<0.1", ".5", "2.5 mg", "see a, b"]),
        (["0.5", "1"], None),
        (["0,1", "0,1,2"], None),
        (["a, b"], None),
    ],
)
def test_a_decimal_comma_is_refused_until_a_key_answers(tmp_path, values, with_points):
    text = "id;rate\n" + "".join(f"{place};{value}\n" for place, value in enumerate(values))

    def rates(**keys):
        return [row["rate"] for row in table_of(tmp_path, "s.csv", text.encode(), **keys)]

    assert rates(decimal=".") == values and rates(decimal=",") == (with_points or values)
    if with_points:
        with pytest.raises(OutlastError, match=r"s\.csv:[23]: rate=.* may have a decimal comma.*decimal: "):
            rates()
    else:
        assert rates() == values


def test_only_odd_rows_are_dropped(tmp_path):
    text = b"flags,n\n,1\ntotal,5\n-b,3\nTotal,9\nMean,3\n"
    assert [row["flags"] for row in table_of(tmp_path, "s.csv", text, odd_rows="drop")] == ["", "total", "-b"]
    assert len(table_of(tmp_path, "s.csv", b"pooling\nfirst\nmean\nmax\n")) == 3


def test_a_point_that_may_separate_thousands_is_refused_beside_decimal_commas(tmp_path):
    with pytest.raises(OutlastError, match=r"s\.csv:3: .*n=1\.234 may separate thousands"):
        table_of(tmp_path, "s.csv", b"id;n\na;1,5\nb;1.234\n", decimal=",")


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("inside", ["\n", "\r\n"])
def test_a_line_break_within_quotes_stays_as_it_is(tmp_path, ending, inside):
    text = ending.join(["id,text", f'1,"a{inside}b"', '2,27" wide', ""])
    assert [row["text"] for row in table_of(tmp_path, "s.csv", text.encode())] == [f"a{inside}b", '27" wide']


@pytest.mark.parametrize("values", [["x; y"], ["x; y", "z; w"], ["x;y", "plain", "more"], ["a|b", "c", "d\te"]])
def test_a_lone_column_may_hold_other_separators(tmp_path, values):
    data = "\n".join(["text", *values, ""]).encode()
    assert table_of(tmp_path, "s.csv", data) == [{"text": value} for value in values]
    assert shards_of(tmp_path, {"s.csv": data}, count=1) == [data]


@pytest.mark.parametrize("data", [b"Samples\nid;x\n1;2\n", b"my text\nx; y\nz; w\n"])
def test_a_title_that_may_be_a_lone_columns_name_is_refused(tmp_path, data):
    with pytest.raises(OutlastError, match="title"):
        shards_of(tmp_path, {"s.csv": data}, count=1)


CLEAN = 'id,text\n1,"a, b"\n2,é\n'


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "\n \n\n").encode(),
        ("Run 12,\n\n" + CLEAN).encode(),
        CLEAN.encode() + b"\x1a",
    ],
    ids=["bom", "utf-16", "crlf", "cr", "blanks", "title", "dos"],
)
def test_a_file_means_the_same_to_a_table_and_to_shards(tmp_path, data):
    shards = shards_of(tmp_path, {"s.csv": data}, rows=1)
    rows = [row for shard in shards for row in csv.DictReader(io.StringIO(shard.decode(), newline=None))]
    assert rows == table_of(tmp_path, "s.csv", data) == [{"id": "1", "text": "a, b"}, {"id": "2", "text": "é"}]
