"""Datasets in their real formats go through shards and come out whole."""

import bz2
import datetime
import gzip
import lzma

import datasets
import pyarrow
import pyarrow.parquet as parquet
import pytest
from subjects.datasets import LINES, reviews
from subjects.shards import COPY, sharded

from outlast.formats import extras

CODECS = {"gz": gzip, "zst": extras.zstd(), "xz": lzma, "bz2": bz2}
KEEP_ALL = """python -c "
import datasets, os
datasets.load_from_disk(os.environ['OUTLAST_INPUT']).save_to_disk(os.environ['OUTLAST_OUTPUT'])"
"""


def write_arrow(path, table, new=pyarrow.ipc.new_file):
    with new(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=7)


@pytest.mark.parametrize("codec", CODECS)
def test_compressed_text_in_and_out(project, codec):
    project.write(f"in.jsonl.{codec}", CODECS[codec].compress(LINES[:90]) + CODECS[codec].compress(LINES[90:]))
    sharded(project, input=f"in.jsonl.{codec}", count=3, merge=f"out.jsonl.{codec}", keeps_rows=True)
    project.run()
    assert CODECS[codec].decompress((project.path / f"out.jsonl.{codec}").read_bytes()) == LINES
    project.write(f"in.jsonl.{codec}", CODECS[codec].compress(LINES)[:-9])
    assert "Check that it is whole" in project.run(code=2).stderr


def test_outputs_that_are_compressed_already_pass_through(project):
    project.write("in.jsonl", LINES)
    sharded(
        project,
        'xz < "$OUTLAST_INPUT" > "$OUTLAST_OUTPUT"',
        input="in.jsonl",
        count=3,
        merge="out.jsonl.xz",
        keeps_rows=True,
    )
    project.run()
    assert lzma.decompress((project.path / "out.jsonl.xz").read_bytes()) == LINES


@pytest.mark.parametrize(
    ("new", "read"), [(pyarrow.ipc.new_file, pyarrow.ipc.open_file), (pyarrow.ipc.new_stream, pyarrow.ipc.open_stream)]
)
def test_arrow_keeps_its_types(project, new, read):
    kinds = pyarrow.array(["a", "b", "c"] * 10).dictionary_encode()
    table = pyarrow.table(
        {"n": pyarrow.array(range(30), "uint8"), "kind": kinds, "deep": [{"x": [n]} for n in range(30)]}
    )
    write_arrow(project.path / "in.arrow", table, new)
    sharded(project, input="in.arrow", rows=11, merge="out.arrow", keeps_rows=True)
    project.run()
    assert read(project.path / "out.arrow").read_all().equals(table)


def test_a_hugging_face_dataset_keeps_its_features(project):
    reviews(50).save_to_disk(project.path / "in", num_shards=3)
    sharded(project, KEEP_ALL, input="in", count=2, merge="out", keeps_rows=True)
    assert "50 rows" in project.outlast("plan", "r.yaml").stdout
    project.run()
    merged = datasets.load_from_disk(project.path / "out")
    assert merged.features == reviews(1).features and merged.to_list() == reviews(50).to_list()
    project.outlast("merge", "--output", "out.parquet")
    assert parquet.read_table(project.path / "out.parquet").to_pylist() == reviews(50).to_list()


def test_a_dataset_of_several_splits_is_named(project):
    datasets.DatasetDict(train=reviews(3), test=reviews(2)).save_to_disk(project.path / "in")
    sharded(project, input="in", count=2)
    assert "holds the splits test and train" in project.run(code=2).stderr.replace(", train", " and train")


def test_hive_partitions_stay_columns(project):
    table = pyarrow.table({"n": range(12), "lang": ["de"] * 6 + ["en us"] * 6})
    parquet.write_to_dataset(table, project.path / "in", partition_cols=["lang"])
    project.write("in/_SUCCESS", "")
    for source in ("in", "in/**/*.parquet"):
        sharded(project, input=source, rows=5, merge="out.parquet")
        project.run("--redo", "stage=t")
        assert parquet.read_table(project.path / "out.parquet").to_pylist() == table.to_pylist()


def test_an_int96_date_far_ahead_is_kept(project):
    dates = [datetime.datetime(9999, 12, 31), datetime.datetime(2020, 1, 1)]
    table = pyarrow.table({"until": pyarrow.array(dates, pyarrow.timestamp("us"))})
    parquet.write_table(table, project.path / "in.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    sharded(project, input="in.parquet", count=2, merge="out.parquet")
    project.run()
    assert parquet.read_table(project.path / "out.parquet")["until"].to_pylist() == dates


def test_a_column_that_is_all_null_in_one_shard_is_widened(project):
    for shard, value in enumerate([None, "x", None]):
        parquet.write_table(pyarrow.table({"n": [shard], "note": [value]}), project.path / f"{shard}.parquet")
    sharded(project, 'cp $shard.parquet "$OUTLAST_OUTPUT"', count=3, merge="out.parquet")
    project.run()
    assert parquet.read_table(project.path / "out.parquet")["note"].to_pylist() == [None, "x", None]


def test_what_cannot_be_joined_is_refused_before_it_runs(project):
    sharded(project, count=2, merge="out.npy")
    assert ".npy files cannot be joined" in project.run(code=2).stderr


def test_a_missing_extra_is_named(project):
    project.write("hidden/pyarrow.py", "raise ImportError")
    project.env["PYTHONPATH"] = str(project.path / "hidden")
    write_arrow(project.path / "in.arrow", pyarrow.table({"n": [1]}))
    sharded(project, input="in.arrow", count=1)
    assert "outlast[arrow]" in project.run(code=2).stderr


def test_whole_files_of_any_format(project):
    for number in (1, 2, 10):
        project.write(f"in/a b{number}.bin", bytes([0, number]))
    script = 'while read -r path; do cat "$path"; done < "$OUTLAST_INPUT" > "$OUTLAST_OUTPUT"'
    sharded(project, script, input="in", files=2, merge="out.bin")
    project.run()
    assert (project.path / "out.bin").read_bytes() == bytes([0, 1, 0, 2, 0, 10]) and len(project.tasks()) == 2


@pytest.mark.parametrize(
    ("script", "merge", "why"),
    [
        ('head -c -3 "$OUTLAST_INPUT"', "out.jsonl", "its last line is not whole JSON"),
        ('gzip < "$OUTLAST_INPUT" | head -c -5', "out.jsonl.gz", "damaged gzip"),
        ("head -c -5 whole.parquet", "out.parquet", "lacks its footer"),
        ("printf 'a,b\\n1,2\\n3'", "out.csv", "cut short in its last row"),
    ],
)
def test_a_torn_output_is_bad(project, script, merge, why):
    project.write("in.jsonl", LINES)
    parquet.write_table(pyarrow.table({"n": [1]}), project.path / "whole.parquet")
    sharded(project, script + ' > "$OUTLAST_OUTPUT"', input="in.jsonl", count=1, merge=merge)
    assert why in project.run(code=1).stdout
    assert project.causes() == {"t[shard=0]": ["bad_output"]} and not (project.path / merge).exists()


def test_keeps_rows(project):
    project.write("in.jsonl", LINES)
    sharded(project, 'grep -v ": 7}" "$OUTLAST_INPUT" > "$OUTLAST_OUTPUT"', input="in.jsonl", count=2, keeps_rows=True)
    assert "it wrote 49 rows for 50" in project.run(code=1).stdout
    assert project.causes() == {"t[shard=0]": ["bad_output"], "t[shard=1]": [None]}


def test_an_input_that_is_replaced_mid_run_is_noticed(project):
    project.write("in.jsonl", LINES)
    sharded(project, f"sed s/n/N/ in.jsonl > new && mv new in.jsonl; {COPY}", input="in.jsonl", count=3)
    assert "has changed since it was split" in project.run("-j", 1, code=1).stdout
    assert sorted(map(str, project.causes().values())) == ["['error']", "['error']", "[None]"]
