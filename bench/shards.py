"""Time and memory for 2 GB of rows, split and merged.

A merge is synced to disk and `cat` is not, so that ratio depends on the page cache. Against the quickest round of
`cat` it is 12. Most of outlast's time goes into parsing each record.

That memory counts shared libraries once. A compressed input is unpacked three times before its first shard starts: to
check it, to find the cuts and to repack it. For 2 GB of bzip2 that takes over ten minutes, and its peak has been
measured only for 200 MB: 73 MB.
"""

import bz2
import contextlib
import gzip
import json
import lzma
import random
import time

import datasets
import pyarrow
import pyarrow.parquet as parquet

from bench.timing import in_turns, timed
from outlast.base.process import procs
from outlast.formats import extras
from outlast.formats.counting import count_rows

SIZE = 2 * 10**9
_WORDS = random.Random(1).choices([f"word{n}" for n in range(5000)], k=110_000)
ROWS = [{"id": n, "text": " ".join(_WORDS[n * 27 : n * 27 + 27])} for n in range(4000)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
REPEATS = SIZE // len(LINES)


def write_text(path, block=LINES, header=b""):
    with open(path, "wb") as file:
        file.write(header)
        file.writelines(block for _ in range(REPEATS))


def write_csv(path):
    write_text(path, "".join(f"{row['id']},{row['text']}\n" for row in ROWS).encode(), b"id,text\n")


def write_compressed(path):
    """As members end to end, which every one of these formats allows, since xz would take an hour over the whole."""
    codec = {".gz": gzip, ".zst": extras.zstd(), ".xz": lzma, ".bz2": bz2}[path.suffix]
    write_text(path, codec.compress(LINES))


def whole_table():
    """Its chunks are all the same memory."""
    return pyarrow.concat_tables([pyarrow.Table.from_pylist(ROWS)] * REPEATS)


def write_parquet(path):
    parquet.write_table(whole_table(), path, use_dictionary=False)


def write_arrow(path):
    table = whole_table()
    with pyarrow.ipc.new_file(str(path), table.schema) as writer:
        writer.write_table(table)


def write_dataset(path):
    datasets.disable_progress_bars()
    datasets.Dataset(whole_table(), fingerprint="bench").save_to_disk(path)


FORMATS = {
    ".jsonl": write_text,
    ".csv": write_csv,
    **dict.fromkeys((".jsonl.gz", ".jsonl.zst", ".jsonl.xz", ".jsonl.bz2"), write_compressed),
    ".parquet": write_parquet,
    ".arrow": write_arrow,
    "-dataset": write_dataset,
}


def sharded(project, source, target):
    shards = {"input": source, "count": 16, "merge": target}
    project.recipe(json.dumps({"stages": {"t": {"shards": shards, "run": 'mv "$OUTLAST_INPUT" "$OUTLAST_OUTPUT"'}}}))


def peaks(project, at_once=2):
    """In MB: of all of outlast's processes together, with shared libraries counted once, and of the largest."""
    command, together, largest = project.start("run", "r.yaml", "-j", at_once), 0, 0
    while command.poll() is None:
        time.sleep(0.05)
        with contextlib.suppress(AttributeError, IndexError):
            processes = [procs.look(command.pid), *project.leftovers()]
            largest = max(largest, *(process.rss_mb for process in processes))
            shares = (procs.read(process.pid, "smaps_rollup").partition(b"\nPss:")[2] for process in processes)
            together = max(together, sum(int(share.split()[0]) for share in shares) / 1024)
    assert command.returncode == 0, command.communicate()
    return together, largest


def shards(project):
    """splitting and merging 2 GB"""
    write_text(project.path / "in.jsonl")
    sharded(project, "in.jsonl", "out.jsonl")
    scripts = {
        "cat": "cat in.jsonl > out.jsonl",
        "cat, synced to disk as a merge is": "cat in.jsonl > out.jsonl; sync out.jsonl",
    }
    in_turns(project, scripts | {"outlast": "outlast run r.yaml"}, 3, "rm -rf .outlast out.jsonl; sync")
    timed(project, "cmp in.jsonl out.jsonl")
    for suffix in FORMATS:
        measure(project, suffix)


def measure(project, suffix):
    timed(project, "rm -rf .outlast in[.-]* out[.-]*")
    FORMATS[suffix](project.path / f"in{suffix}")
    target = "out.jsonl" if suffix.endswith((".gz", ".xz", ".bz2")) else f"out{suffix}"  # whose packing takes minutes
    sharded(project, f"in{suffix}", target)
    began, (together, largest) = time.monotonic(), peaks(project)
    took = time.monotonic() - began
    assert count_rows(str(project.path / target)) == len(ROWS) * REPEATS
    print(f"  in{suffix:<12} {together:4.0f} MB together, {largest:4.0f} MB the largest, {took:4.0f} s", flush=True)
