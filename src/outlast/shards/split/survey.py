"""Reads an input file once, to check it and to learn where it can be cut."""

from __future__ import annotations

import contextlib
import dataclasses
import zlib
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from io import BufferedIOBase
from typing import Any

from ...agent.staging.splits import checksum_of
from ...base.errors import OutlastError
from ...formats import kinds
from ...formats.arrow.columnar import ColumnarFile
from ...formats.compression import DamagedError, codec_in
from ...formats.text import rows, sheets
from ...formats.text.streams import HEAD_BYTES, is_direct, open_data
from ...formats.text.textfile import shown
from ...formats.urls import is_url, stamp_of

CHECKED_AT_LEAST = 1 << 20  # of a file that is cut by size
STRIDE = 256  # rows between the offsets that are kept


@dataclass
class Source:
    """One input file. Its `length` is in rows, or in bytes when it is cut by size."""

    path: str
    stamp: tuple[int, int]
    reading: str = ""
    delimiter: str = ""
    length: int = 0
    start: int = 0
    stop: int = 0
    header: tuple[int, int] | None = None
    columns: list[str] | None = None
    has_blanks: bool = False
    first_empty_line: int = 0  # of a row that has all of its separators, and no value
    is_packed: bool = False
    most_rows: int = 0  # if only so many were to be read
    checksum: int = 0
    marks: array[int] = field(default_factory=lambda: array("Q"))  # offsets of rows; or the first row of each block
    file: Any = None  # of a columnar format


@contextlib.contextmanager
def naming_faults(path: str) -> Iterator[None]:
    try:
        yield
    except rows.MalformedError as error:
        raise OutlastError(f"{shown(path)}:{error.line}: {error}.") from None
    except DamagedError as error:
        raise OutlastError(f"{shown(path)} is {error}. Check that it is whole.") from None
    except OSError as error:
        if is_url(path):
            raise OutlastError(f"{path} cannot be read: {error.strerror or error}.") from None
        raise OutlastError(f"{shown(path)} cannot be read ({error}). Check that it is whole.") from None


def survey_columns(path: str, kind: str, is_trial: bool = False) -> Source:
    with naming_faults(path):
        source = Source(path, stamp_of(path, as_listed=True), file=ColumnarFile(path, kind))
        for size in source.file.block_sizes():
            source.marks.append(source.length)
            source.length += size
        source.stop = source.length
        source.checksum = source.stamp[1] if is_url(path) or is_trial else checksum_of(path, kind)
    return source


def survey_text(
    path: str, kind: str, by_size: bool, delimiter: str = "", reading: str = "", most_rows: int = 0
) -> Source:
    """A sheet's `delimiter` and `reading` are found out, unless they are given. With `most_rows`, it ends there."""
    with naming_faults(path), open_data(path) as file:
        unread = Source(path, stamp_of(path, as_listed=True), kind, is_packed=not is_direct(path), most_rows=most_rows)
        _check_start(_head(file, path), kind)
        file.seek(0)
        unread.start = rows.skip_bom(file)
        if kind not in kinds.SHEETS:
            return _read_through(unread, rows.records(file, kind), by_size)
        file.seek(0)
        return sheets.read_data(
            file, lambda sheet: _read_sheet(unread, file, sheet), "\t" if kind == "tsv" else ",", delimiter, reading
        )


def _head(file: BufferedIOBase, path: str) -> bytes:
    try:
        return file.read(HEAD_BYTES)
    except DamagedError:
        if codec_in(path):
            raise
        return kinds.head_of(path, HEAD_BYTES)  # its NULs only looked like UTF-16 or UTF-32


def _check_start(head: bytes, kind: str) -> None:
    if not rows.is_text(head):
        raise rows.MalformedError(
            1,
            "this is not text, so it cannot be cut into lines. Use `files` to give each shard whole files, or "
            "convert it to JSON Lines, CSV, Parquet or Arrow",
        )
    if kind == "jsonl" and rows.is_json_document(head):
        raise rows.MalformedError(1, f"{rows.NOT_JSON_LINES}, or use `files`")


def _read_sheet(unread: Source, file: BufferedIOBase, sheet: sheets.Sheet) -> Source:
    source = dataclasses.replace(unread, reading=sheet.reading, delimiter=sheet.delimiter, marks=array("Q"))
    return _read_through(source, sheets.sheet_rows(file, sheet), by_size=False)


def _read_through(source: Source, records: Iterator[rows.TextRecord], by_size: bool) -> Source:
    position = source.start
    for line, record, cells in records:
        start, position = position, position + len(record)
        source.checksum = zlib.crc32(record, source.checksum)
        if cells is None:
            source.has_blanks = True
        elif source.delimiter and source.header is None:
            if len(cells) > 1 and sheets.filled_width(cells) == 1:
                raise rows.MalformedError(
                    line, "this looks like a title, not a header. Remove the lines above the header"
                )
            source.header, source.columns, source.start = (start, position), cells, position
        else:
            if source.reading == "jsonl":
                rows.check_json(line, record)
            elif cells and not source.first_empty_line and rows.is_blank(record, cells):
                source.first_empty_line = line
            if source.length % STRIDE == 0:
                source.marks.append(start)
            source.length += 1
        if (by_size and position > CHECKED_AT_LEAST) or 0 < source.most_rows <= source.length:
            break
    source.stop = position
    if by_size:
        size, changed_at = source.stamp
        source.stop, source.length = size, size - source.start
        source.checksum = zlib.crc32(b"%d" % changed_at, source.checksum)
    return source
