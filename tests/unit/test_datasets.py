"""Datasets in their real formats go through shards and come out whole."""

import gzip

from subjects.datasets import LINES

from outlast.agent.staging.splits import extract
from outlast.formats import copies
from outlast.formats.text import streams
from outlast.shards.split import ranges as splitting
from outlast.shards.split.finding import Input
from outlast.shards.split.unpacking import make_copies


def test_a_compressed_file_is_not_unpacked_once_for_each_shard(tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "BLOCK_BYTES", 64)
    (tmp_path / "in.jsonl.gz").write_bytes(gzip.compress(LINES))
    splits = splitting.split(Input([str(tmp_path / "in.jsonl.gz")]), {"count": 10}, 99).splits
    make_copies(splits, str(tmp_path / "cache"))
    monkeypatch.setattr(streams, "unpacked", None)
    shards = []
    for split in splits:
        extract(split, str(tmp_path / "shard"), str(tmp_path / "cache"))
        shards.append((tmp_path / "shard").read_bytes())
    assert b"".join(shards) == LINES
