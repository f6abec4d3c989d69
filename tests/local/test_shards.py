"""Splitting and merging."""

import gzip
import os

import pyarrow
import pyarrow.parquet as parquet
import pytest
from subjects.shards import COPY, sharded


def test_a_glob_of_csv_files_merges_under_one_header_with_no_copy_left(project):
    for number in (1, 2, 10):
        project.write(f"in/part-{number}.csv", f'a;b\n{number};"x\ny"\n')
    sharded(project, input="in/*.csv", count=5, merge="out/all.csv.gz")
    project.run()
    assert gzip.decompress((project.path / "out/all.csv.gz").read_bytes()) == b'a;b\n1;"x\ny"\n2;"x\ny"\n10;"x\ny"\n'
    holders = [
        path for path in (project.path / ".outlast").rglob("*") if path.is_file() and b'"x\ny"' in path.read_bytes()
    ]
    assert {path.parent.parent.name for path in holders} == {"outputs"}


def test_parquet(project):
    table = pyarrow.table({"n": range(100), "text": [f"row {n}" for n in range(100)]})
    parquet.write_table(table, project.path / "in.parquet", row_group_size=7)
    sharded(project, input="in.parquet", rows=30, merge="out.parquet")
    project.run()
    assert parquet.read_table(project.path / "out.parquet").equals(table)
    parquet.write_table(table.select(["n"]), project.path / "other.parquet")
    sharded(
        project,
        f'{COPY}; [ $shard != 2 ] || cp other.parquet "$OUTLAST_OUTPUT"',
        input="in.parquet",
        rows=30,
        merge="out.parquet",
    )
    assert "has the schema (n: int64)" in project.run("--redo", "shard=2", code=1).stdout
    assert parquet.read_table(project.path / "out.parquet").equals(table)


def test_only_an_accepted_attempts_output_is_published_and_a_missing_shard_stops_the_merge(project):
    script = 'echo "$OUTLAST_SHARD of $OUTLAST_SHARDS" >> "$OUTLAST_OUTPUT"; test $OUTLAST_SHARD != 1 -o -e mended'
    sharded(project, script, count=3, merge="out.txt")
    project.run(code=1)
    assert "1 shard of 3 has no output: 1" in project.outlast("merge", code=1).stderr
    assert not (project.path / "out.txt").exists()
    assert "left out 1 shard: 1" in project.outlast("merge", "--partial").stderr
    assert project.read(".outlast/r/partial/t/out.txt") == "0 of 3\n2 of 3\n"
    assert not (project.path / "out.txt").exists()
    project.touch("mended")
    project.run()
    assert project.read("out.txt") == "0 of 3\n1 of 3\n2 of 3\n"


@pytest.mark.parametrize("inside", ["", "/deep/part"])
def test_an_output_cut_short_after_its_success_is_not_merged(project, inside):
    script = f'out="$OUTLAST_OUTPUT{inside}"; mkdir -p "$(dirname "$out")"; seq 100 > "$out"'
    sharded(project, script, count=3, merge="out")
    project.run()
    output = project.tasks()["t[shard=1]"]["outputs"]["output"][0]
    os.truncate(output + inside, 10)
    said = project.outlast("merge", "--output", "again", code=1).stderr
    assert "has 10 bytes, but its task wrote 292" in said and "--redo stage=t --redo shard=1." in said
    assert "left out 1 shard: 1" in project.outlast("merge", "--partial", "--output", "again").stderr
    assert "--redo stage=t --redo shard=1." in project.run("--redo", "t[shard=1]", code=2).stderr
    project.run("--redo", "stage=t", "--redo", "shard=1")
    assert os.path.getsize(output + inside) == 292
    project.outlast("merge", "--output", "again")


def test_one_shard_alone_merges_nothing_and_a_shard_must_write(project):
    sharded(project, '[ $shard = 1 ] || echo x > "$OUTLAST_OUTPUT"', count=2, merge="out.txt")
    project.run("--only", "shard=0")
    assert not (project.path / "out.txt").exists()
    project.run(code=1)
    assert project.causes()["t[shard=1]"] == ["bad_output"]


def test_a_changed_layout_or_input_runs_again_but_a_touched_one_does_not(project):
    project.write("in.txt", "a\nb\nc\n")
    sharded(project, input="in.txt", count=3, merge="out.txt")
    project.run()
    project.write("in.txt", "a\nb\nc\n")
    assert "stale" not in project.run().stderr
    project.write("in.txt", "a\nB\nc\n")
    assert "3 results are stale" in project.run().stderr and project.read("out.txt") == "a\nB\nc\n"
    project.write("in.txt", "a\nb\nc\n")
    sharded(project, input="in.txt", count=2, merge="out.txt")
    project.run()
    assert project.read("out.txt") == "a\nb\nc\n" and project.status()["counts"]["total"] == 2
    assert len(list(project.path.glob(".outlast/r/outputs/t/*"))) == 2


def test_a_merge_never_writes_over_its_input(project):
    project.write("in.txt", "a\n")
    (project.path / "link.txt").symlink_to("in.txt")
    for source, target in (
        ("in.txt", "./in.txt"),
        ("in.txt", "link.txt"),
        ("i*.txt", "in2.txt"),
        ("in.txt", "."),
        ("in.txt", "r.yaml"),
        ("**/i*.txt", "in2.txt"),
    ):
        sharded(project, input=source, count=1, merge=target)
        assert "would write over the input" in project.run(code=2).stderr
    sharded(project, input="in.txt", count=1)
    project.run()
    assert "would write over" in project.outlast("merge", "--output", "in.txt", code=1).stderr


def test_binary_outputs_are_joined_byte_for_byte_and_damaged_gzip_is_named(project):
    script = r"""printf '\037\213\010\001\377' > "$OUTLAST_OUTPUT" """
    sharded(project, script, count=2, merge="out.bam")
    project.run()
    assert (project.path / "out.bam").read_bytes() == b"\x1f\x8b\x08\x01\xff" * 2
    assert "is damaged gzip" in project.outlast("merge", "--output", "out.jsonl", code=1).stderr


def test_a_merge_never_writes_over_a_table_named_from_home(project):
    project.env["HOME"] = str(project.path)
    project.write("t.csv", "name\na\n")
    project.recipe("stages: {t: {table: ~/t.csv, shards: {count: 1, merge: ~/t.csv}, run: 'true'}}")
    assert "would write over the input" in project.run(code=2).stderr
