"""URLs in `shards`, against an S3 server on loopback."""

import contextlib
import gc
import gzip
import io
import itertools
import json
import random

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from subjects.serving import as_lines, output
from testbed import until

from outlast.formats import object_store

COPY = 'cp "$OUTLAST_INPUT" "$OUTLAST_OUTPUT"; mark ran'


def rows(start, stop):
    return [{"id": at, "text": f"row {at}"} for at in range(start, stop)]


def encoded(records, ending):
    if ending.startswith("jsonl"):
        return (gzip.compress if ending.endswith("gz") else bytes)(as_lines(records).encode())
    write = pyarrow.parquet.write_table if ending == "parquet" else pyarrow.feather.write_feather
    write(pyarrow.Table.from_pylist(records), buffer := io.BytesIO())
    return buffer.getvalue()


def write(project, shards, **keys):
    project.write("same.py", "def work(rows):\n    return rows\n")
    project.recipe(json.dumps({"stages": {"t": {"shards": shards} | (keys or {"map": {"call": "same:work"}})}}))


@pytest.mark.parametrize("ending", ["jsonl", "jsonl.gz", "parquet", "arrow"])
def test_objects_are_split_in_order_and_merged_into_an_object(project, s3, ending):
    for name, start in (("2", 0), ("10", 7)):
        s3.put(f"in/{name}.{ending}", encoded(rows(start, start + 7), ending))
    write(project, {"input": f"{s3.url}/in/*.{ending}", "rows": 5, "merge": f"{s3.url}/all.jsonl", "keeps_rows": True})
    project.run("-j", 1)
    assert s3.get("all.jsonl").decode() == as_lines(rows(0, 14))
    assert not any(
        s3.secret.encode() in path.read_bytes() for path in project.path.glob(".outlast/**/*") if path.is_file()
    )


def test_a_prefix_of_parquet_has_its_partitions_as_columns_and_a_delta_table_is_refused(project, s3):
    s3.put("t/lang=en/a.parquet", encoded(rows(0, 1), "parquet"))
    s3.put("t/_SUCCESS", b"")
    write(project, {"input": f"{s3.url}/t", "count": 1, "merge": "out.jsonl"})
    project.run()
    assert output(project) == [{"id": 0, "text": "row 0", "lang": "en"}]
    s3.put("t/_delta_log/0.json", b"{}")
    assert "is a Delta table" in project.run(code=2).stderr


def test_a_script_gets_its_shard_by_range_and_a_new_version_makes_it_stale(project, s3):
    for last in (60_000, 60_001):
        s3.put("in.jsonl", whole := encoded(rows(0, last), "jsonl"))
        write(project, {"input": f"{s3.url}/in.jsonl", "count": 2, "output": f"{s3.url}/out/$shard.jsonl"}, run=COPY)
        project.run()
        assert s3.get("out/0.jsonl") + s3.get("out/1.jsonl") == whole
    project.run()
    assert len(project.marks("ran")) == 4
    assert all(span for method, path, span in s3.requests if method == "GET" and path.endswith("in.jsonl"))
    write(project, {"input": f"{s3.url}/in.jsonl", "count": 1, "output": f"{s3.url}/out/$shard.jsonl"}, run=COPY)
    project.run()
    assert s3.names("out") == ["out/0.jsonl"]


def test_an_object_that_changes_mid_run_is_noticed(project, s3):
    s3.put("in.jsonl", encoded(rows(0, 4), "jsonl"))
    write(project, {"input": f"{s3.url}/in.jsonl", "count": 2, "merge": "out.jsonl"}, run=f"{COPY}; await go")
    project.run("--detach", "-j", 1)
    project.await_marks("ran")
    s3.put("in.jsonl", encoded(rows(4, 8), "jsonl"))
    project.touch("go")
    assert "has changed since it was split" in project.outlast("wait", code=1).text
    project.run()
    assert output(project) == rows(4, 8)


def test_a_store_that_fails_for_a_while_is_waited_out(project, s3):
    s3.put("in.parquet", encoded(rows(0, 9), "parquet"))
    write(project, {"input": f"{s3.url}/in.parquet", "count": 2, "output": f"{s3.url}/out/$shard.jsonl"})
    count = itertools.count()
    s3.answers = lambda *_: 503 if next(count) % 7 in (1, 2) else None
    project.run("-j", 1)
    assert (s3.get("out/0.jsonl") + s3.get("out/1.jsonl")).decode() == as_lines(rows(0, 9))


def test_an_upload_that_is_superseded_or_cancelled_is_never_published(project, s3):
    write(project, {"count": 1, "output": f"{s3.url}/$shard.txt"}, run='echo $OUTLAST_ATTEMPT > "$OUTLAST_OUTPUT"')
    s3.answers = lambda method, _: 503 if method == "PUT" else None
    project.run("--detach")
    until(lambda: any(method == "PUT" for method, _, _ in s3.requests), "the upload")
    project.outlast("cancel", code=None)
    s3.answers = lambda *_: None
    assert s3.names() == []
    project.run("--fresh")
    assert s3.get("0.txt") == b"2\n"


def test_an_upload_that_stops_halfway_leaves_nothing(s3, tmp_path, monkeypatch):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("s3fs.S3FileSystem.cachable", False)
    (source := tmp_path / "large").write_bytes(data := random.Random(0).randbytes(60 << 20))
    for last in (8, 9, 10, 99):  # within the second part, before it is closed, before it is committed, and never
        calls = itertools.count(1)

        def check_wanted():
            if next(calls) == last:  # noqa: B023
                raise KeyboardInterrupt

        with contextlib.suppress(KeyboardInterrupt):
            object_store.upload(str(source), f"{s3.url}/large", check_wanted)
        gc.collect()
        assert s3.names() == ["large"] * (last == 99) and "Uploads" not in s3.client.list_multipart_uploads(
            Bucket=s3.bucket
        )
    with object_store.open_object(f"{s3.url}/large") as file:
        chance = random.Random(1)
        for start, size in [
            (chance.choice([0, 65000, len(data) - 70000, 9 << 20]), chance.randrange(1 << 21)) for _ in range(12)
        ]:
            file.seek(start)
            assert file.read(size) == data[start : start + size]


@pytest.mark.parametrize(
    ("key", "url", "said"),
    [
        ("input", "s3://missing/*.jsonl", "there is no such bucket"),
        ("input", "BUCKET/other-*.jsonl", "matches no object"),
        ("output", "s3://missing/$shard.jsonl", "there is no such bucket"),
        ("merge", "s3://missing/all.jsonl", "there is no such bucket"),
        ("merge", "BUCKET/folder/", "a store cannot take a folder whole"),
        ("input", "s3://id:secret@bucket/in.jsonl", "holds a password"),
        ("input", "gs://bucket/in.jsonl", "pip install gcsfs"),
        ("output", "s4://bucket/$shard.jsonl", "no driver for"),
    ],
)
def test_a_url_that_cannot_work_is_refused_before_anything_runs(project, s3, key, url, said):
    project.write("hidden/gcsfs.py", "raise ImportError")  # even where it is installed, it must not call out
    project.env["PYTHONPATH"] = str(project.path / "hidden")
    s3.put("in.jsonl", encoded(rows(0, 2), "jsonl"))
    write(project, {"input": f"{s3.url}/in.jsonl", "count": 1, key: url.replace("BUCKET", s3.url)}, run=COPY)
    error = project.run(code=2).stderr
    assert said in error and error.count("\n") == 1 and not project.marks("ran")


def test_a_refused_key_is_one_clear_error(project, s3):
    write(project, {"input": f"{s3.url}/*.jsonl", "count": 1}, run=COPY)
    s3.answers = lambda *_: 403
    assert "check the credentials" in project.run(code=2).stderr


def test_a_trial_reads_only_the_start_of_a_large_input(project, s3):
    for name in "ab":
        s3.put(f"{name}.jsonl", encoded(rows(0, 100_000), "jsonl"))
    write(project, {"input": f"{s3.url}/*.jsonl", "count": 8, "output": f"{s3.url}/out/$shard.jsonl"})
    assert as_lines(rows(0, 2)) in project.run("--limit", 2).stdout
    spans = {(path[-7:], span) for method, path, span in s3.requests if span}
    assert spans == {("a.jsonl", "bytes=0-65535")} and s3.names("out") == []
