"""Splitting and merging."""

import csv
import gzip
import io
import json
import os

import pyarrow
import pyarrow.parquet as parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlast.agent.staging.splits import extract
from outlast.base.errors import OutlastError
from outlast.shards.merge.drafts import write_whole
from outlast.shards.split import ranges as splitting
from outlast.shards.split import survey
from outlast.shards.split.finding import Input

COPY = 'cp "$OUTLAST_INPUT" "$OUTLAST_OUTPUT"'


def shards_of(folder, files, count=None, rows=None):
    for name, data in files.items():
        (folder / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    shards = []
    keys = {"count": count} if count else {"rows": rows}
    for piece in splitting.split(Input([str(folder / name) for name in files]), keys, 1000).pieces:
        extract(piece, str(folder / "shard"))
        shards.append((folder / "shard").read_bytes())
    return shards


def sharded(project, run=COPY, **shards):
    project.recipe(json.dumps({"stages": {"t": {"shards": shards, "run": run}}}))


@pytest.mark.parametrize("kind", ["csv", "tsv", "jsonl", "csv.gz", "jsonl.gz"])
def test_no_record_is_ever_cut_lost_or_moved(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(survey, "STRIDE", 3)
    rows = st.lists(st.text('a,;\t"\n\u2028é', max_size=4).map(lambda cell: ["x", cell]), min_size=1, max_size=9)
    delimiter = "\t" if kind == "tsv" else ","

    def saved(records, ending, bom, blanks, final):
        def line(record):
            csv.writer(out := io.StringIO(), delimiter=delimiter).writerow(record)
            return json.dumps(record, ensure_ascii=False) if "json" in kind else out.getvalue()[:-2]

        lines = map(line, records if "json" in kind else [["h1", "h2"], *records])
        return ("\ufeff" * bom + (ending * (1 + blanks)).join(lines) + ending * final).encode()

    @given(
        st.lists(rows, min_size=1, max_size=3),
        st.integers(1, 12),
        st.sampled_from(["\n", "\r\n"]),
        *[st.booleans()] * 4,
    )
    def check(files, number, ending, bom, blanks, final, by_rows):
        saves = {f"{place}.{kind}": saved(records, ending, bom, blanks, final) for place, records in enumerate(files)}
        found = []
        try:
            shards = shards_of(tmp_path, saves, *((None, number) if by_rows else (number, None)))
        except OutlastError as error:
            assert kind == "tsv" and "read in two ways" in str(error)
            return
        for shard in shards:
            if "json" in kind:
                found.append([json.loads(line.decode()) for line in shard.split(b"\n")[:-1]])
            else:
                header, *records = csv.reader(io.StringIO(shard.decode(), newline=""), delimiter=delimiter)
                assert header == ["h1", "h2"]
                found.append(records)
        assert [record for shard in found for record in shard] == [record for records in files for record in records]
        sizes = list(map(len, found))
        assert set(sizes[:-1]) <= {number} if by_rows else len(sizes) == number and max(sizes) - min(sizes) <= 1

    check()


def test_a_large_input_is_cut_by_size_at_line_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(splitting, "READ_THROUGH_BYTES", 0)
    monkeypatch.setattr(survey, "CHECKED_AT_LEAST", 0)

    @given(st.lists(st.text("ab", max_size=20).map(json.dumps), min_size=1, max_size=9), st.integers(1, 12))
    def check(lines, count):
        shards = shards_of(tmp_path, {"a.jsonl": "\n".join(lines).encode(), "b.jsonl": b"1\n"}, count)
        assert [line for shard in shards for line in shard.decode().splitlines()] == [*lines, "1"]

    check()
    (tmp_path / "a.jsonl").write_text("1\n" * 50 + "{oops\n" + "1\n" * 9)
    sound, torn = splitting.split(Input([str(tmp_path / "a.jsonl")]), {"count": 2}, 9).pieces
    extract(sound, str(tmp_path / "shard"))
    with pytest.raises(OutlastError, match=r"a\.jsonl:51: this is not JSON"):
        extract(torn, str(tmp_path / "shard"))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.jsonl": b'{}\n\n{"a": 1,}\n'}, "a.jsonl:3: this is not JSON"),
        ({"a.csv": b'a,b\n"1\n2",3\n4,"5\n6,7\n'}, "a.csv:4: this row cannot be read"),
        ({"a.csv": b"a,b\n1,2,3\n"}, "a.csv:2: this row has 3 cells, but the header has 2"),
        ({"a.tsv": b'n\ttext\n1\t"Best ever\n2\tFine\n3\tA 27"\n4\tDull\n'}, "a.tsv:2: .* read in two ways"),
        ({"a.csv": b"id,lane\nS1,1\n[Cloud_Settings],\nx,y\n"}, "a.csv:3: .Cloud_Settings. begins another section"),
        ({"a.json": b'[\n  {"a": 1}\n]\n'}, "a.json:1: this is one JSON document"),
        ({"a.tar": bytes(257) + b"ustar\0" + bytes(999)}, "a.tar:1: this is not text.*`files`"),
        ({"a.csv": b"a,b\n1,2\n", "b.csv": b"b,a\n1,2\n"}, "b.csv:1: its columns differ"),
        ({"a.txt": b""}, "a.txt:1: there are no records"),
    ],
)
def test_malformed_input_is_named(tmp_path, files, message):
    with pytest.raises(OutlastError, match=message):
        shards_of(tmp_path, files, 2)


@pytest.mark.parametrize(
    "saved", [b"My title\na,b\n1,2\n3,4\n", b"My title,\n\na,b\n1,2\n \n3,4", "a,b\n1,2\n3,4\n".encode("utf-16")]
)
def test_a_sheet_as_people_save_it_gives_the_clean_ones_shards(tmp_path, saved):
    assert shards_of(tmp_path, {"a.csv": saved}, 2) == [b"a,b\n1,2\n", b"a,b\n3,4\n"]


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


@pytest.mark.parametrize("overlap_at", range(5))
def test_merges_that_overlap_each_leave_a_whole_folder(tmp_path, overlap_at):
    target, overlaps = tmp_path / "merged", [overlap_at]

    def write(draft):
        for shard in range(5):
            os.makedirs(f"{draft}/shard-{shard}")
            if shard in overlaps:
                overlaps.clear()
                write_whole(str(target), write)

    (tmp_path / ".merged.merging-of-one-that-was-killed").mkdir()
    write_whole(str(target), write)
    assert len(os.listdir(target)) == 5 and os.listdir(tmp_path) == ["merged"]
