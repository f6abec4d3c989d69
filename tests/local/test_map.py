"""The `map` key: rows through Python, in workers that load once."""

import csv
import gzip
import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from subjects.map import merged, prepare, rows_in


def test_a_class_is_built_once_for_each_worker_and_each_combination(project):
    shards = {"input": "rows.jsonl", "count": 10, "merge": "out-$model.jsonl"}
    prepare(project, keys={"matrix": {"model": ["a", "b"]}, "shards": shards, "setup": "cat; exec > /dev/null"})
    project.run("-j", 1)
    assert len(project.marks("load")) == 2
    assert rows_in(project, "out-b.jsonl") == [{"i": i, "by": "b"} for i in range(100)]
    stats = project.json("stats")
    assert [stats["aggregate"][key] for key in ("total_rows_processed", "total_output_tokens")] == [200, 400]
    assert stats["time"]["cpu"]["loading_seconds"] == pytest.approx(
        stats["aggregate"]["sum_model_load_seconds"], abs=0.01
    )
    assert stats["time"]["cpu"]["loading_seconds"] > 0


def test_rows_that_raise_or_kill_are_set_aside_and_the_rest_are_merged_in_order(project):
    body = (
        'if i in (0, 31): raise ValueError(f"bad {i}")\nif i == 40: os.kill(os.getpid(), 11)\nif i == 99: os._exit(0)'
    )
    prepare(project, body, max_rejects=2)
    said = project.run().text
    assert merged(project) == [i for i in range(100) if i not in (0, 31, 40, 99)]
    path = project.status()["stages"][0]["rejects"]["file"]
    assert f"t: 4 rows failed, and were written to {path}" in said
    assert [(each["row"]["i"], each["error"]) for each in rows_in(project, path)] == [
        (0, "ValueError: bad 0"),
        (31, "ValueError: bad 31"),
        (40, "the process ended with exit 139 (SIGSEGV)"),
        (99, "the process ended with exit 0"),
    ]
    total = project.json("stats")["aggregate"]
    assert [
        total[f"total_{key}"]
        for key in ("rows_processed", "rows_all_attempts", "rows_dropped_by_error", "output_tokens")
    ] == [100, 100, 4, 192]
    prepare(project)
    project.run("--redo", "stage=t")
    assert merged(project) == list(range(100)) and not os.path.exists(path)


def test_one_reject_too_many_fails_the_shard_and_mended_code_starts_it_afresh(project):
    prepare(project, "assert i != 20, 'no good'", shards=1)
    said = project.run(code=1).text
    assert "row 21 of its shard fails by itself, and `max_rejects` is 0 (AssertionError: no good)" in said
    prepare(project, 'row["i"] = -i', shards=1)
    project.run()
    assert merged(project) == [-i for i in range(100)]


@pytest.mark.parametrize(
    ("body", "keys", "cause", "words"),
    [
        ("pass", {"call": "model:Missing"}, "error", "model:Missing could not be loaded"),
        ("return None", {"max_rejects": 1000}, "error", "no row has worked"),
        ("return rows[1:]", {}, "bad_output", "it made 87 rows of 100, and `keeps_rows` is set"),
        (
            "if i >= 50: os.environ['x'] = open('gone', 'w').name\nassert not os.path.exists('gone')",
            {"max_rejects": 1000},
            "error",
            "a row that had worked now fails too",
        ),
    ],
    ids=["missing", "wrong for all", "drops rows", "fails from some time on"],
)
def test_what_is_no_rows_fault_fails_the_shard_and_rejects_nothing(project, body, keys, cause, words):
    prepare(project, body, shards=1, **keys)
    assert words in project.run(code=1).text
    assert project.causes() == {"t[shard=0]": [cause]} and not list(project.path.glob("**/rejects"))


def test_an_outage_that_only_some_rows_feel_rejects_none(project):
    body = 'if i % 10 == 5 and os.environ["OUTLAST_ATTEMPT"] in "12": raise ConnectionRefusedError(111, "refused")'
    prepare(project, body, shards=1, max_rejects=100)
    project.run()
    assert merged(project) == list(range(100)) and len(project.marks("load")) == 1
    assert project.causes() == {"t[shard=0]": ["transient", "transient", None]}


def test_a_cancelled_shard_saves_all_that_it_has_made(project):
    prepare(project, 'if i in (0, 24): os.system(f"mark at{i}")\nif i == 24: os.system("await go")', shards=1)
    project.run("--detach")
    project.await_marks("at24")
    project.outlast("cancel", code=None)
    project.touch("go")
    project.run()
    assert merged(project) == list(range(100)) and len(project.marks("at0")) == 1
    stats, (first, last) = project.json("stats"), project.tasks()["t[shard=0]"]["attempts"]
    resumed = stats["per_shard"][0]["metrics"]["seconds_resumed"]
    assert resumed > 0 and stats["aggregate"]["wall_clock_runtime_seconds"] > last["wall_seconds"] + resumed
    assert stats["time"]["cpu"]["lost_seconds"]["cancelled"] == pytest.approx(
        first["wall_seconds"] - resumed, abs=0.002
    )


def test_each_format_goes_in_and_out_and_stages_chain(project):
    project.write("in.csv", b'\xef\xbb\xbfid;text\r\n1;"a;\r\nb"\r\n\r\n2;c\r\n3;d\r\n')
    project.write("in.txt", b"one\r\n\r\nthree\r\n")
    pq.write_table(pa.table({"id": pa.array([1, 2, 3], pa.int32())}), project.path / "in.parquet")
    project.write(
        "steps.py",
        """
        def same(rows): return rows
        def upper(rows): return (row.upper() for row in rows)
        def score(rows): return [row | ({"score": 0.5, "note": "x"} if row["id"] == 3 else {"score": 1}) for row in rows]
        """,
    )
    project.recipe("""
        stages:
          sheet: {shards: {input: in.csv, count: 2, merge: out.csv}, map: {call: "steps:same"}}
          lines: {shards: {input: in.txt, count: 2, merge: out.txt.gz}, map: {call: "steps:upper"}}
          table: {shards: {input: in.parquet, count: 3, merge: out.parquet}, map: {call: "steps:score"}}
          after: {shards: {from: table, merge: out.jsonl}, map: {call: "steps:same"}}
    """)
    project.run()
    with open(project.path / "out.csv", newline="") as file:
        assert list(csv.reader(file)) == [["id", "text"], ["1", "a;\r\nb"], ["2", "c"], ["3", "d"]]
    assert gzip.decompress((project.path / "out.txt.gz").read_bytes()) == b"ONE\n\nTHREE\n"
    table = pq.read_table(project.path / "out.parquet")
    assert table.schema.field("id").type == pa.int32()
    assert table.to_pydict() == {"id": [1, 2, 3], "score": [1, 1, 0.5], "note": [None, None, "x"]}
    assert [row["score"] for row in rows_in(project, "out.jsonl")] == [1, 1, 0.5]


def test_a_bad_map_is_refused_by_line(project):
    project.recipe("""
        stages:
          a: {map: {call: score.py}, shards: {input: r.yaml, count: 1}}
          b: {map: {call: "a:b"}, shards: {count: 1}}
          c: {map: {call: "a:b"}, shards: {input: r.yaml, count: 1}, run: "true"}
    """)
    said = project.run(code=2).stderr
    assert 'r.yaml:2: a.map.call: "score.py" is not `module:name`' in said and "`run` is missing" not in said
    assert "r.yaml:3: b.map: this takes its rows from `shards`" in said and "r.yaml:4: c.map: this stands in" in said


def test_a_shard_never_mixes_two_versions_of_a_helper(project):
    body = """row["version"] = helper.VERSION
if i == 50 and helper.VERSION == "first": raise ValueError
if i == 60 and helper.VERSION == "second": open("helper.py", "w").write("VERSION = 'the third'"); os._exit(1)"""
    prepare(project, body, shards=1)
    project.write("model.py", "import helper\n" + project.read("model.py"))
    project.write("helper.py", "VERSION = 'first'")
    project.run(code=1)
    project.write("helper.py", "VERSION = 'second'")
    project.run()
    assert [row["version"] for row in rows_in(project, "out.jsonl")] == ["the third"] * 100
    assert project.json("stats")["aggregate"]["total_rows_processed"] == 100


def test_a_control_that_works_only_from_a_cache_hides_no_outage(project):
    body = """if i == 10: open("down", "w")
assert i in self.__dict__.setdefault("seen", set()) or not os.path.exists("down")
self.seen.add(i)"""
    prepare(project, body, shards=1, max_rejects=100)
    assert "a row that had worked now fails too" in project.run(code=1).text


def test_a_shard_of_one_bad_row_is_judged_once_its_worker_has_seen_a_good_one(project):
    prepare(project, "assert i", rows=3, shards=3, max_rejects=1)
    project.run("-j", 1)
    assert merged(project) == [1, 2]


def test_tables_keep_odd_values_and_a_dataset_opens_with_its_new_column(project):
    import datasets  # which is slow

    features = datasets.Features({"label": datasets.ClassLabel(names=["no", "yes"])})
    datasets.Dataset.from_dict({"label": [0, 1, 0]}, features).save_to_disk(project.path / "data")
    project.write("in.txt", "0\n1\n2\n3\n")
    project.write(
        "steps.py",
        """
        import enum
        class Kind(str, enum.Enum):
            SEMI = "x;y"
        def odd(rows): return [{"a": [Kind.SEMI, "", "c\\rd", [1]][int(row)]} for row in rows]
        async def score(rows): return [row | {"score": 0.5} for row in rows]
        """,
    )
    project.recipe("""
        stages:
          sheet: {shards: {input: in.txt, count: 1, merge: out.csv}, map: {call: "steps:odd"}}
          after: {shards: {from: sheet, merge: out.jsonl}, map: {call: "steps:score"}}
          set: {shards: {input: data, count: 2, merge: scored}, map: {call: "steps:score"}}
    """)
    project.run()
    assert [row["a"] for row in rows_in(project, "out.jsonl")] == ["x;y", "", "c\rd", "[1]"]
    scored = datasets.load_from_disk(project.path / "scored")
    assert scored.features["label"].names == ["no", "yes"] and scored.to_dict() == {
        "label": [0, 1, 0],
        "score": [0.5] * 3,
    }


def test_a_worker_that_is_retired_gives_back_its_port(project):
    project.write("rows.jsonl", '{"x": 1}\n' * 12)
    project.write("same.py", "def same(rows):\n    return rows\n")
    stage = {"shards": {"input": "rows.jsonl", "rows": 1}, "map": {"call": "same:same"}}
    stage["setup"] = "echo $shard $MASTER_PORT >> ports"  # which takes a worker for each shard
    project.recipe(json.dumps({"stages": {"t": stage}}))
    project.run("-j", 1)
    ports = project.read("ports").split()[1::2]
    assert len(ports) == 12 and len(set(ports)) < 12


@pytest.mark.parametrize("failure", ["raise ValueError", "os._exit(1)"])
def test_a_row_that_fails_in_one_attempt_only_costs_no_reject(project, failure):
    prepare(project, f'if i == 20 and os.environ["OUTLAST_ATTEMPT"] == "1": {failure}', shards=1)
    project.run()
    assert merged(project) == list(range(100))


def test_batches_larger_than_a_pipe_do_not_block_it(project):
    lengths = [10, 3_000_000, 400_000, 400_000, 10, 3_000_000]
    project.write("in.txt", "".join("x" * length + "\n" for length in lengths))
    project.write("steps.py", "def f(rows): return [row * 4 for row in rows]")
    project.recipe("stages: {t: {shards: {input: in.txt, count: 1, merge: out.txt}, map: {call: 'steps:f', batch: 1}}}")
    project.run()
    assert list(map(len, project.read("out.txt").split())) == [4 * length for length in lengths]


def to_parquet(project, function, **keys):
    pq.write_table(pa.table({"i": range(20)}), project.path / "in.parquet")
    project.write("steps.py", f"import numpy, os\ndef f(rows): return {function}")
    shards = {"input": "in.parquet", "count": 2, "merge": "out.parquet", "keeps_rows": True}
    project.recipe(json.dumps({"stages": {"t": {"shards": shards, "map": {"call": "steps:f", "batch": 4} | keys}}}))
    project.run()
    return pq.read_table(project.path / "out.parquet")


def test_one_text_among_integers_is_a_reject_even_as_the_first_row(project):
    function = '[row | {"n": "n/a" if row["i"] in (0, 15) else 1, "v": numpy.ones(2, "u1")} for row in rows]'
    table = to_parquet(project, function, max_rejects=5)
    assert table["i"].to_pylist() == [i for i in range(20) if i not in (0, 15)]
    assert table.schema.types == [pa.int64(), pa.int64(), pa.list_(pa.uint8())]
    rejects = rows_in(project, ".outlast/r/rejects/t.jsonl")
    assert [each["row"] for each in rejects] == [{"i": 0}, {"i": 15}] and "is string here" in rejects[0]["error"]
    assert project.json("stats")["aggregate"]["total_rows_processed"] == 20


def test_a_shard_of_rows_without_columns_keeps_them(project):
    table = to_parquet(project, '[row if row["i"] >= 10 else {} for row in rows]')
    assert table.to_pydict() == {"i": [None] * 10 + list(range(10, 20))}


def test_a_tsv_without_quoting_stays_so_through_a_chain(project):
    text = 'n\tv\n1\t"Hello"\n2\t"Hi" she said\n3\t"a, b"\n'
    project.write("in.tsv", text)
    project.write("steps.py", "def same(rows): return rows")
    project.recipe("""
        defaults: {map: {call: "steps:same"}}
        stages:
          a: {shards: {input: in.tsv, count: 3}}
          b: {shards: {from: a, merge: out.tsv}}
          c: {shards: {from: b, merge: out.jsonl}}
    """)
    project.run()
    assert project.read("out.tsv") == text
    assert [row["v"] for row in rows_in(project, "out.jsonl")] == ['"Hello"', '"Hi" she said', '"a, b"']


def test_a_dataset_with_arrays_opens_after_a_map(project):
    import datasets  # which is slow

    square = datasets.Array2D((2, 2), "float32")
    features = datasets.Features({"kept": square, "cut": square})
    squares = [[[n, 0.5], [1, 2]] for n in range(5)]
    datasets.Dataset.from_dict({"kept": squares, "cut": squares}, features).save_to_disk(project.path / "in")
    project.write("steps.py", "def f(rows): return [row | {'cut': row['cut'][:1]} for row in rows[1:]]")
    project.recipe("stages: {t: {shards: {input: in, count: 2, merge: out}, map: {call: 'steps:f'}}}")
    project.run()
    result = datasets.load_from_disk(project.path / "out")
    assert result.features["kept"] == square
    assert result.to_list() == [{"kept": squares[n], "cut": squares[n][:1]} for n in (1, 2, 4)]


def test_a_dataset_that_would_not_open_is_not_written(project):
    pq.write_table(
        pa.table({"m": pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8()))}), project.path / "in.parquet"
    )
    project.write("steps.py", "def same(rows): return rows")
    project.recipe("stages: {t: {shards: {input: in.parquet, count: 1, merge: out}, map: {call: 'steps:same'}}}")
    assert "which a Hugging Face dataset cannot. End `merge` in .parquet" in project.run(code=1).text


def test_geometry_keeps_its_type_and_its_coordinate_system(project):
    project.python("""
        import pyarrow as pa, pyarrow.parquet as pq
        class Shapes(pa.ExtensionType):
            def __init__(self): super().__init__(pa.binary(), "geoarrow.wkb")
            def __arrow_ext_serialize__(self): return b'{"crs": "srid:5070"}'
            @classmethod
            def __arrow_ext_deserialize__(cls, *_): return cls()
        points = pa.array([b"\\x01\\x01\\0\\0\\0" + bytes(16)] * 3)
        pq.write_table(pa.table({"g": Shapes().wrap_array(points)}), "in.parquet", store_schema=False)
    """)
    project.write("steps.py", "def same(rows): return rows")
    project.recipe("""
        stages:
          a: {shards: {input: in.parquet, count: 2, merge: a.parquet}, run: 'cp "$OUTLAST_INPUT" "$OUTLAST_OUTPUT"'}
          b: {shards: {from: a, merge: b.parquet}, map: {call: "steps:same"}}
    """)
    project.run()
    for name in ("in", "a", "b"):
        assert str(pq.ParquetFile(project.path / f"{name}.parquet").schema[0].logical_type) == "Geometry(crs=srid:5070)"
