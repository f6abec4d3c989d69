"""How many rows a task's output has, and whether it ends where a row does."""

from __future__ import annotations

import os
from collections import deque
from io import BufferedIOBase

from . import kinds
from .compression import DamagedError, codec_named
from .text import rows, sheets
from .text.streams import HEAD_BYTES, is_direct, open_data, text_chunks

_STREAM_END = kinds.ARROW_STREAM + bytes(4)
_GLANCE_BYTES = 1 << 16


def count_rows(path: str) -> int | None:
    """None if it is of no format that has rows. Raises DamagedError or MalformedError."""
    if columns := kinds.columnar_kind_in(path):
        from .arrow import datasets
        from .arrow.columnar import ColumnarFile

        files = datasets.open_files(path) if columns == kinds.DATASET else [ColumnarFile(path, columns, "ns")]
        return sum(sum(file.block_sizes()) for file in files)
    if os.path.isdir(path):
        return None
    with open_data(path) as file:
        if not rows.is_text(file.read(HEAD_BYTES)):
            return None
        file.seek(0)
        kind = kinds.kind_named(path)
        if kind in kinds.SHEETS:
            return sheets.read_data(file, lambda sheet: _count_sheet(file, sheet), "\t" if kind == "tsv" else ",")
        rows.skip_bom(file)
        count = 0
        for line, record, cells in rows.records(file, "jsonl" if kind == "jsonl" else "text"):
            count += cells is not None
            if kind == "jsonl" and cells is not None:
                rows.check_json(line, record)
        return count


def _count_sheet(file: BufferedIOBase, sheet: sheets.Sheet) -> int:
    return max(0, sum(cells is not None for _, _, cells in sheets.sheet_rows(file, sheet)) - 1)


def check_ending(path: str) -> None:
    """Raises DamagedError if it was cut short. Only its end is read, unless it is compressed."""
    if columns := kinds.columnar_kind_in(path):
        _check_columns(path, columns)
    elif os.path.isfile(path) and (codec_named(path) or kinds.holds_text(path)):
        tail, kind = _tail(path), kinds.kind_named(path)
        if kind == "jsonl" and _ends_inside_json(tail):
            raise DamagedError("cut short: its last line is not whole JSON")
        if kind in kinds.SHEETS and tail and not tail.endswith(b"\n"):
            _check_last_row(path)


def ends_plainly(path: str) -> bool:
    """Whether a glance at the end of a file that is not compressed shows that `check_ending` would pass it."""
    kind, tail = kinds.kind_named(path), _last_bytes(path, _GLANCE_BYTES)
    if kind == "jsonl":
        return (len(tail) < _GLANCE_BYTES or tail.strip().count(b"\n") > 1) and not _ends_inside_json(tail)
    return kind not in kinds.SHEETS or tail.endswith(b"\n")


def _check_columns(path: str, kind: str) -> None:
    """Without pyarrow where that is possible, since the task may have its own."""
    if kind == kinds.DATASET:
        from .arrow import datasets

        for each in datasets.data_files(path):
            if not os.path.exists(each):
                raise DamagedError(f"a dataset that lacks its {os.path.basename(each)}")
            _check_columns(each, kinds.ARROW)
    elif not _last_bytes(path, len(_STREAM_END)).endswith((kinds.PARQUET_MAGIC, b"ARROW1", _STREAM_END)):
        if kinds.head_of(path).startswith(kinds.ARROW_STREAM):  # which need not say where it ends
            count_rows(path)
        else:
            raise DamagedError(f"cut short: this {kind.title()} file lacks its footer")


def _last_bytes(path: str, count: int) -> bytes:
    with open(path, "rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - count))
        return file.read()


def _tail(path: str) -> bytes:
    """At least its last two lines, if they are within the limit of a record."""
    if is_direct(path):
        tail = _last_bytes(path, HEAD_BYTES)
        return tail if tail.strip().count(b"\n") > 1 else _last_bytes(path, rows.MAX_RECORD_BYTES)
    chunks: deque[bytes] = deque()
    for chunk in text_chunks(path):
        if chunk.strip().count(b"\n") > 1 or sum(map(len, chunks)) > rows.MAX_RECORD_BYTES:
            chunks.clear()
        chunks.append(chunk)
    return b"".join(chunks)


def _ends_inside_json(tail: bytes) -> bool:
    """A task may write other text under such a name. That is no record, and so no torn one."""
    before, _, last = tail.removeprefix(b"\xef\xbb\xbf").rstrip().rpartition(b"\n")
    if not last or rows.json_complaint(last.decode(errors="replace").encode()) is None:
        return False
    previous = before.rstrip().rpartition(b"\n")[2]
    if previous.startswith(b"{") and rows.json_complaint(previous) is None:
        return last.startswith(b"{") or not tail.endswith(b"\n")
    return last.startswith(b'{"') or last == b"{"


def _check_last_row(path: str) -> None:
    with open_data(path) as file:
        last_line = 1 + sum(chunk.count(b"\n") for chunk in iter(lambda: file.read(HEAD_BYTES), b""))
    try:
        count_rows(path)
    except rows.MalformedError as error:
        if error.line == last_line or "unexpected end of data" in str(error):
            raise DamagedError(f"cut short in its last row, on line {error.line}") from None
