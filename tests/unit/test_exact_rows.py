"""What goes into a sharded stage comes out: the same rows, types and numbers."""

import copy
import csv
import datetime
import decimal
import io
import json
import os
import random

import numpy as np
import pyarrow as pa
import pytest
from arrow_tables import assert_same, exact_values, random_table
from hypothesis import given
from hypothesis import strategies as st
from in_process import through
from subjects.exact_rows import read, write

from outlast.base.errors import OutlastError

SEEDS = range(int(os.environ.get("OUTLAST_TESTS_TABLES", "60")))


@pytest.fixture(autouse=True)
def _without_syncing(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: None)


def same(rows):
    return rows


@pytest.mark.parametrize("ending", ["parquet", "arrow"])
def test_any_table_comes_out_of_cp_and_of_an_identity_map_as_it_went_in(tmp_path, ending):
    source, target = tmp_path / f"in.{ending}", tmp_path / f"out.{ending}"
    for seed in SEEDS:
        rng = random.Random(seed)
        print("seed", seed)
        table = write(source, random_table(rng), rng.randrange(1, 50))
        for function in (None, same):
            assert_same(read(through(source, target, function, rng.randrange(1, 9), rng.randrange(1, 12))), table)


@pytest.mark.parametrize("ending", ["parquet", "arrow"])
def test_columns_keep_their_types_when_rows_are_copied_dropped_and_repeated(tmp_path, ending):
    source, target = tmp_path / f"in.{ending}", tmp_path / f"out.{ending}"

    def function(rows):
        return [copy.deepcopy(row) | {"new": 0.5} for row in rows for _ in range((row["c0"] + 1) % 3)]

    for seed in SEEDS:
        rng = random.Random(seed)
        print("seed", seed)
        table = write(source, random_table(rng), rng.randrange(1, 50))
        result = read(through(source, target, function, rng.randrange(1, 9), rng.randrange(1, 12)))
        expected = pa.concat_tables(table.slice(row, 1) for row in range(len(table)) for _ in range((row + 1) % 3))
        assert_same(result.drop_columns("new"), expected)


def test_values_that_move_to_other_rows_stay_exact(tmp_path):
    """They are not in the batch that they come out with, so they are made anew from Python's."""
    source, target = tmp_path / "in.arrow", tmp_path / "out.arrow"
    for seed in SEEDS:
        print("seed", seed)
        table, before = write(source, random_table(random.Random(seed))), []

        def late_by_one(rows, before=before):
            before += rows
            return [before[max(0, row["c0"] - 1)] for row in rows]

        result = read(through(source, target, late_by_one, 1, 3))
        for column, wanted in zip(result.columns, table.columns, strict=True):
            values = exact_values(wanted)
            assert exact_values(column) == values[:1] + values[:-1]


CELLS = st.text(' a1,;|\t"\n\ré', max_size=5)


@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_any_sheet_comes_out_of_cp_and_of_an_identity_map_as_it_went_in(tmp_path, delimiter):
    ending = "csv" if delimiter == "," else "tsv"
    source, target = tmp_path / f"in.{ending}", tmp_path / f"out.{ending}"

    @given(st.integers(1, 3), st.lists(st.lists(CELLS, min_size=3, max_size=3), min_size=1), st.integers(1, 6))
    def check(width, rows, count):
        rows = [row[:width] for row in [["x", "y", "z"], *rows]]
        csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
        source.write_bytes(text.getvalue().encode())
        for function in (None, same):
            try:
                through(source, target, function, count)
            except OutlastError as error:  # a stray quote in TSV, or one column that looks like a title and a table
                assert "two ways" in str(error) or (width == 1 and "title" in str(error))
                return
            with open(target, newline="") as file:
                assert list(csv.reader(file, delimiter=delimiter)) == rows

    check()


NUMBERS = st.decimals(allow_nan=False, allow_infinity=False).map(str) | st.sampled_from(
    ["1e400", "-1e-400", "-0.0", "99999999999999.99"]
)
JSON_TEXTS = st.recursive(
    NUMBERS | st.sampled_from(["null", "true", "0." + "123" * 9]) | st.text(max_size=3).map(json.dumps),
    lambda inner: (
        st.lists(inner, max_size=3).map(lambda parts: f"[{','.join(parts)}]")
        | st.lists(inner, max_size=3).map(
            lambda parts: "{" + ",".join(f'"k{n}":{x}' for n, x in enumerate(parts)) + "}"
        )
    ),
    max_leaves=6,
)


def test_any_json_lines_come_out_of_cp_and_of_a_map_as_they_went_in(tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"

    def values(path):
        return [json.loads(line, parse_float=decimal.Decimal) for line in path.read_bytes().splitlines()]

    @given(st.lists(JSON_TEXTS, min_size=1, max_size=8), st.integers(1, 6))
    def check(texts, count):
        source.write_text("".join(f'{{"v": {text}}}\n' for text in texts))
        assert through(source, target, None, count).read_bytes() == source.read_bytes()
        through(source, target, lambda rows: [row | {"new": 1} for row in rows], count)
        assert values(target) == [row | {"new": 1} for row in values(source)]

    check()


def mapped(tmp_path, function, table=None, **keys):
    write(tmp_path / "in.parquet", pa.table({"i": range(12)}) if table is None else table)
    return read(through(tmp_path / "in.parquet", tmp_path / "out.parquet", function, **keys))


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda i: np.full(3, i / 7, "f4"), pa.list_(pa.float32())),
        (lambda i: np.full(i % 2, i, "u1") if i % 3 else [], pa.list_(pa.uint8())),
        (lambda i: np.full((2, i), i, "f2"), pa.list_(pa.list_(pa.float16()))),
        (lambda i: np.arange(6, dtype=">i2").reshape(2, 3).T, pa.list_(pa.list_(pa.int16()))),
        (lambda i: {"box": np.ones((1, 2), "i4"), "p": np.float32(i)}, pa.struct({"box": pa.list_(pa.list_(pa.int32())), "p": pa.float32()})),
        (lambda i: np.float32(i / 7) if i > 5 else None, pa.float32()),
        (lambda i: np.array(i, "i1"), pa.int8()),
        (lambda i: np.bool_(i % 2), pa.bool_()),
        (lambda i: np.array(["a", "bc"]), pa.list_(pa.string())),
        (lambda i: 2**63 + i if i > 5 else i, pa.uint64()),
        (lambda i: i if i < 6 else i + 0.5, pa.float64()),
    ],
)  # fmt: skip
def test_new_values_keep_their_dtype(tmp_path, make, kind):
    result = mapped(tmp_path, lambda rows: [{"v": make(row["i"])} for row in rows], count=3)
    expected = json.loads(json.dumps([make(i) for i in range(12)], default=lambda value: value.tolist()))
    assert result["v"].type == kind and result["v"].to_pylist() == expected


def test_a_function_may_reuse_its_buffer(tmp_path):
    buffer = np.zeros((4, 2), "f4")

    def function(rows):
        buffer[:] = [[row["i"]] for row in rows]
        return [{"v": each} for each in buffer]

    assert mapped(tmp_path, function)["v"].to_pylist() == [[i, i] for i in range(12)]


def test_a_changed_column_keeps_its_type_only_where_that_holds_the_new_values(tmp_path):
    floats, pair = pa.array([0.5] * 4, pa.float32()), pa.struct({"n": pa.int8(), "x": pa.float32()})
    table = pa.table(
        {
            "twice": floats,
            "tenth": floats,
            "other": floats,
            "list": pa.array([[1]] * 4, pa.list_(pa.int8())),
            "pair": pa.array([{"n": 1, "x": 0.5}] * 4, pair),
            "map": pa.array([[("a", 1)]] * 4, pa.map_(pa.string(), pa.int32())),
            "text": ["a", None, None, "b"],
            "old": pa.array([[("a", 1)]] * 4, pa.map_(pa.string(), pa.int8())),
        }
    )

    def function(rows):
        for row in rows:
            row.update(twice=1.0, tenth=0.1, other=np.float64(0.5), new=row.pop("old"), text=row["text"] and 1.5)
            row["list"].append(2)
            row["pair"]["n"] = 1000
            row["map"] = dict(row["map"], b=2)
        return rows

    result = mapped(tmp_path, function, table, count=2, batch=1)
    assert {field.name: field.type for field in result.schema} == {
        "twice": pa.float32(),
        "tenth": pa.float64(),
        "other": pa.float64(),
        "list": pa.list_(pa.int8()),
        "pair": pa.struct({"n": pa.int64(), "x": pa.float32()}),
        "map": pa.map_(pa.string(), pa.int32()),
        "text": pa.float64(),
        "new": pa.map_(pa.string(), pa.int64()),
    }
    first = result.to_pylist()[0]
    assert (first["tenth"], first["list"], first["pair"]["n"], first["map"]) == (
        0.1,
        [1, 2],
        1000,
        [("a", 1), ("b", 2)],
    )


@pytest.mark.parametrize("batch", [1, 5, 32])
@pytest.mark.parametrize("places", [[0], [0, 1, 2], [7], [11]])
@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        (1, "n/a"),
        (0.5, True),
        (datetime.date(2020, 1, 1), datetime.datetime(2020, 1, 1, 12)),
        ([1], ["a"]),
        ("a", b"a"),
        (0.5, 2**60 + 1),
    ],
)
def test_the_rows_whose_type_is_the_odd_one_fail(tmp_path, batch, places, usual, odd):
    rejects = []
    result = mapped(
        tmp_path,
        lambda rows: [row | {"v": odd if row["i"] in places else usual} for row in rows],
        batch=batch,
        rejects=rejects,
    )
    assert [each.place for each in rejects] == places
    assert result.to_pylist() == [{"i": i, "v": usual} for i in range(12) if i not in places]


def test_shards_that_disagree_on_a_type_are_named(tmp_path):
    with pytest.raises(OutlastError, match=r'"v" is string in .*1\.parquet, but int64 in the shards before'):
        mapped(tmp_path, lambda rows: [{"v": 1 if row["i"] < 6 else "1"} for row in rows], count=2)


@pytest.mark.parametrize("filled_from", [0, 7, 12])
def test_rows_and_structs_without_columns_are_still_there(tmp_path, filled_from):
    result = mapped(tmp_path, lambda rows: [{"v": 1} if row["i"] >= filled_from else {} for row in rows], count=3)
    assert len(result) == 12 and result.column(0).null_count == filled_from and result.num_columns == 1
    result = mapped(
        tmp_path, lambda rows: [{"s": {"v": 1} if row["i"] >= filled_from else {}} for row in rows], count=3
    )
    assert result["s"].null_count == 0 and result["s"].flatten()[0].null_count == filled_from


def test_notes_on_columns_that_no_longer_hold_are_dropped(tmp_path):
    import pandas

    frame = pandas.DataFrame({"kept": pandas.array([1, None], "Int8"), "changed": pandas.array([1, 2], "Int8")})
    table = pa.Table.from_pandas(frame)
    notes = {b"org.apache.spark.sql.parquet.row.metadata": b"{}", b"licence": b"MIT"}
    table = table.replace_schema_metadata(table.schema.metadata | notes)
    result = mapped(tmp_path, lambda rows: [row | {"changed": 0.1} for row in rows], table, count=2)
    assert set(result.schema.metadata) == {b"pandas", b"licence"}
    assert list(map(str, result.to_pandas().dtypes)) == ["Int8", "float64"]


def test_an_index_that_pandas_notes_as_a_range_stays_only_while_the_rows_do(tmp_path):
    import pandas

    table = pa.Table.from_pandas(pandas.DataFrame({"v": range(6)}, pandas.RangeIndex(100, 106, name="id")))
    assert list(mapped(tmp_path, same, table, count=2).to_pandas().index) == list(range(100, 106))
    moved = mapped(tmp_path, lambda rows: rows[::-1] if rows[0]["v"] else rows, table, count=2)
    assert moved.to_pandas().index.name is None


def test_numpys_times_of_any_unit(tmp_path):
    times = [np.datetime64("2020-01-01"), None, np.datetime64("2020-01-01T00:00:01")]
    result = mapped(tmp_path, lambda rows: [{"t": each} for each in times], batch=12)
    assert result["t"].to_pylist() == [datetime.datetime(2020, 1, 1), None, datetime.datetime(2020, 1, 1, 0, 0, 1)]


@pytest.mark.parametrize("value", ["", "a\tb"])
def test_a_row_that_tsv_without_quotes_cannot_hold_fails(tmp_path, value):
    (tmp_path / "a.tsv").write_text('v\n27" wide\nb\n')
    rejects, function = [], lambda rows: [{"v": row["v"].replace("b", value)} for row in rows]
    assert through(tmp_path / "a.tsv", tmp_path / "out.tsv", function, rejects=rejects).read_text() == 'v\n27" wide\n'
    assert [each.row for each in rejects] == [{"v": "b"}]


def test_json_is_always_valid(tmp_path):
    (tmp_path / "in.txt").write_text("a\n")
    row = {"a": float("nan"), "b": [np.array([1, np.inf], "f4"), {1: -np.inf}], "c": np.datetime64(1, "ns"), "d": "NaN"}
    assert through(tmp_path / "in.txt", tmp_path / "out.jsonl", lambda rows: [row]).read_text() == (
        '{"a": null, "b": [[1.0, null], {"1": null}], "c": "1970-01-01T00:00:00.000000001", "d": "NaN"}\n'
    )


def test_a_time_that_python_cannot_hold_reaches_json_whole(tmp_path):
    write(tmp_path / "in.parquet", pa.table({"t": pa.array([1, 1000], pa.time64("ns"))}))
    lines = through(tmp_path / "in.parquet", tmp_path / "out.jsonl", same).read_text().splitlines()
    assert [json.loads(line)["t"] for line in lines] == ["00:00:00.000000001", "00:00:00.000001"]


@pytest.mark.parametrize(
    ("name", "text", "values"),
    [
        ("a.csv", "n,v\n3,    return x\n,\n4, \n", ["    return x", "", " "]),
        ("a.csv", 'n, v\n1, "a, b"\n2, c\n', ["a, b", "c"]),
        ("a.csv", 'n,v\n1, "a, b"\n2, c\n', ["a, b", "c"]),
        ("a.tsv", 'n\tv\n1\t"a, b"\n2\t"Hi" she said\n3\t"a, b"\n', ['"a, b"', '"Hi" she said', '"a, b"']),
        ("a.tsv", 'n\tv\n1\t"Hello"\n2\t  x\n', ['"Hello"', "  x"]),
        ("a.tsv", '"n"\t"v"\n1\t"Hello"\n2\t"x"\n', ["Hello", "x"]),
        ("a.tsv", 'n\tv\n1\t"say ""hi"""\n2\tx\n', ['say "hi"', "x"]),
    ],
)
def test_every_shard_reads_a_sheet_as_the_whole_file_is_read(tmp_path, name, text, values):
    (tmp_path / name).write_text(text)
    lines = through(tmp_path / name, tmp_path / "out.jsonl", same, count=3).read_text().splitlines()
    assert [json.loads(line)["v"] for line in lines] == values


def test_the_files_of_one_input_are_read_alike(tmp_path):
    (tmp_path / "a.tsv").write_text('n\tv\n1\t"a, b"\n')
    (tmp_path / "b.tsv").write_text('n\tv\n2\t27" wide\n')
    result = through([tmp_path / "a.tsv", tmp_path / "b.tsv"], tmp_path / "out.tsv", same, count=2)
    assert result.read_text() == 'n\tv\n1\t"a, b"\n2\t27" wide\n'


def test_a_sheet_with_both_indents_and_padded_quotes_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text('n,v\n1, "a, b"\n2,    return x\n')
    with pytest.raises(OutlastError, match=r"a\.csv:3: a value here starts with spaces"):
        through(tmp_path / "a.csv", tmp_path / "out.csv", same)
