"""Tables that can be misread, and one meaning for a file, as a table and as the input of shards."""

import csv
import gzip
import io
import subprocess

import pytest
from harness import BIN
from test_shards import shards_of

from outlast.base.errors import OutlastError
from outlast.recipe.table import doubts_about, read_table


def table_of(folder, name, data):
    (folder / name).write_bytes(data)
    return read_table(str(folder / name), [])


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
    ("text", "warning"), [("id,n\na,1\nTotal,1\n", "If it is a total"), ("id,n\n,mg\na,1\n", "If it holds units")]
)
@pytest.mark.parametrize("needs", ["[]", "[first]"])
def test_a_row_that_may_be_no_data_gets_a_warning(project, text, warning, needs):
    project.write("s.csv", text)
    project.recipe(f"stages: {{first: {{run: 'true'}}, t: {{table: s.csv, needs: {needs}, run: 'true'}}}}")
    assert project.run().text.count(warning) == 1 and project.status()["counts"]["succeeded"] == 3


@pytest.mark.parametrize(
    ("values", "warned"),
    [
        (["1", "0,5", ""], True),
        (["1,5E-03"], True),
        (["0.5", "1"], False),
        (["0,1", "0,1,2"], False),
        (["a, b"], False),
    ],
)
def test_a_decimal_comma_gets_a_warning(tmp_path, values, warned):
    text = "id;rate\n" + "".join(f"{place};{value}\n" for place, value in enumerate(values))
    doubts = list(doubts_about(table_of(tmp_path, "s.csv", text.encode())))
    assert ["decimal comma" in doubt for doubt in doubts] == [True] * warned


def test_a_small_table_needs_little_memory(project):
    project.write("s.csv", "a\n1\n")
    project.recipe("stages: {t: {table: s.csv, run: x}}")
    command = f"ulimit -v 500000; {BIN}/outlast plan r.yaml"
    assert subprocess.run(["bash", "-c", command], cwd=project.path, env=project.env, check=False).returncode == 0


CLEAN = 'id,text\n1,"a, b"\n2,é\n'


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "\n,\n\n").encode(),
        ("Run 12,\n\n" + CLEAN).encode(),
        CLEAN.encode() + b"\x1a",
    ],
    ids=["bom", "utf-16", "crlf", "cr", "blanks", "title", "dos"],
)
def test_a_file_means_the_same_to_a_table_and_to_shards(tmp_path, data):
    shards = shards_of(tmp_path, {"s.csv": data}, rows=1)
    rows = [row for shard in shards for row in csv.DictReader(io.StringIO(shard.decode(), newline=None))]
    assert rows == table_of(tmp_path, "s.csv", data) == [{"id": "1", "text": "a, b"}, {"id": "2", "text": "é"}]
