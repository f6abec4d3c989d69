"""Which format a file has."""

from __future__ import annotations

import os

from .compression import codec_named
from .urls import is_url, open_bytes

PARQUET, ARROW, DATASET = "parquet", "arrow", "dataset"  # the last is a Hugging Face dataset, saved to disk
COLUMNAR = (PARQUET, ARROW, DATASET)
SHEETS = ("csv", "tsv")
ARROW_FILE, ARROW_STREAM, PARQUET_MAGIC = b"ARROW1\0\0", b"\xff\xff\xff\xff", b"PAR1"
DATASET_STATE, DATASET_INFO = "state.json", "dataset_info.json"
_PLAIN_TEXT = (".txt", ".text", ".log", ".md")
_BY_SUFFIX = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **{".csv": "csv", ".tsv": "tsv"},
    **dict.fromkeys((".parquet", ".pq"), PARQUET),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), ARROW),
}


def suffix_of(path: str) -> str:
    """A file's suffix, before any of compression: .csv for a.csv.gz."""
    return os.path.splitext(path.lower().removesuffix(codec_named(path)))[1]


def kind_named(path: str) -> str:
    return _BY_SUFFIX.get(suffix_of(path), "text")


def target_complaint(path: str) -> str | None:
    """Why a merge cannot be written to this path, as the user typed it."""
    if is_url(path) and not suffix_of(path.partition("://")[2].partition("/")[2]):
        return "is a URL with no ending, and a store cannot take a folder whole. Name a file, or use `output`."
    if "*" in path or "?" in path:
        return "is a pattern, and a merge is one file. Name that; or end it in / for a folder with each shard's output."
    return None


def output_complaint(path: str) -> str | None:
    """The same for `shards.output`."""
    if "*" in path or "?" in path or not suffix_of(path):
        return "must name a file, whose ending gives its format. Write it like out/part-$shard.parquet."
    return None


def holds_text(path: str) -> bool:
    """By its name."""
    return kind_named(path) in ("jsonl", *SHEETS) or suffix_of(path) in _PLAIN_TEXT


def columnar_kind_in(path: str) -> str | None:
    """By content, since Hive and Spark give their files any name."""
    if os.path.isdir(path):
        return DATASET if is_dataset(path) else None
    head = head_of(path)
    if head.startswith(PARQUET_MAGIC) and not head[4:5].decode("latin-1").isprintable():
        return PARQUET
    # A stream's first message is a schema: its length, and then the offset of its root, which is small.
    return ARROW if head.startswith(ARROW_FILE) or (head.startswith(ARROW_STREAM) and head[9:12] == bytes(3)) else None


def is_dataset(folder: str) -> bool:
    return all(os.path.isfile(os.path.join(folder, name)) for name in (DATASET_STATE, DATASET_INFO))


def head_of(path: str, size: int = 16) -> bytes:
    with open_bytes(path) as file:
        return file.read(size)
