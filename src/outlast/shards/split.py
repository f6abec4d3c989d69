"""Finds where each shard begins and ends. Nothing is copied: a shard is a list of ranges in the input files."""

from __future__ import annotations

import bisect
import itertools
import os
import zlib
from array import array
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..base.errors import OutlastError
from ..base.text import plural
from ..formats import rows
from ..formats.textfile import shown
from ..protocol.plan import Piece

# A larger input of plain lines is cut by size, at line ends, without being read through.
READ_THROUGH_BYTES = 256 << 20
_CHECKED_AT_LEAST = 1 << 20
_STRIDE = 256  # rows between the offsets that are kept
_KINDS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".tsv": "tsv", ".parquet": "parquet", ".pq": "parquet"}


@dataclass
class Source:
    """One input file. Its `length` is in rows, or in bytes when it is cut by size."""

    path: str
    kind: str
    delimiter: str = ""
    length: int = 0
    start: int = 0
    stop: int = 0
    header: tuple[int, int] | None = None
    columns: Any = None
    has_blanks: bool = False
    checksum: int = 0
    marks: array[int] = field(default_factory=lambda: array("Q"))


class Split(NamedTuple):
    """An input cut into shards. The checksum changes when its content does."""

    pieces: list[Piece]
    checksum: int


def suffix_of(path: str) -> str:
    return os.path.splitext(path.lower().removesuffix(".gz"))[1]


def kind_of(path: str) -> str:
    return _KINDS.get(suffix_of(path), "text")


def parquet_module() -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise OutlastError("Parquet needs pyarrow. Install it with `pip install pyarrow`.") from None
    return pyarrow.parquet


def split(paths: list[str], count: int | None, per_shard: int | None, most: int) -> Split:
    kind = kind_of(paths[0])
    if odd := [path for path in paths if kind_of(path) != kind]:
        raise OutlastError(f"{shown(odd[0])} is not of the same format as {shown(paths[0])}. Narrow the pattern.")
    by_size = (
        count is not None
        and kind in ("jsonl", "text")
        and not any(path.lower().endswith(".gz") for path in paths)
        and sum(map(os.path.getsize, paths)) > READ_THROUGH_BYTES
    )
    sources = [_survey(path, kind, by_size) for path in paths]
    first = next((source for source in sources if source.columns is not None), sources[0])
    for source in sources:
        if source.columns is not None and (source.columns != first.columns or source.delimiter != first.delimiter):
            raise OutlastError(
                f"{shown(source.path)}:1: its columns differ from those of {shown(first.path)}. Make them agree."
            )
    total = sum(source.length for source in sources)
    if total == 0:
        raise OutlastError(f"{shown(paths[0])}:1: there are no records to split. Check the input.")
    if per_shard and -(-total // per_shard) > most:
        raise OutlastError(
            f"{shown(paths[0])}: {total:,} rows make more than {most:,} shards, which is the limit. Raise `rows`."
        )
    if per_shard:
        bounds = [*range(0, total, per_shard), total]
    else:
        assert count is not None
        bounds = [shard * (total // count) + min(shard, total % count) for shard in range(count + 1)]
    common = Piece(format=kind, suffix=suffix_of(first.path), delimiter=first.delimiter, parts=[])
    if kind == "parquet":
        common["schema_from"] = first.path
    elif by_size and kind == "jsonl":
        common["unchecked"] = True
    header = [[first.path, *first.header, False]] if first.header else []
    pieces: list[Piece] = [{**common, "parts": header + parts} for parts in _parts(sources, bounds, by_size)]
    return Split(pieces, zlib.crc32(repr([(source.length, source.checksum) for source in sources]).encode()))


def _parts(sources: list[Source], bounds: list[int], by_size: bool) -> list[list[list[Any]]]:
    parts: list[list[list[Any]]] = [[] for _ in bounds[1:]]
    before = 0
    for source in sources:
        first, last = bisect.bisect_right(bounds, before) - 1, bisect.bisect_left(bounds, before + source.length)
        cuts = [bound - before for bound in bounds[first + 1 : last]]
        if source.length:
            offsets = [source.start, *_offsets(source, cuts, by_size), source.stop]
            for shard, (start, stop) in enumerate(itertools.pairwise(offsets), first):
                parts[shard] += [[source.path, start, stop, source.has_blanks and source.kind]] if start < stop else []
        before += source.length
    return parts


def _offsets(source: Source, cuts: list[int], by_size: bool) -> list[int]:
    if source.kind == "parquet" or not cuts:
        return cuts
    offsets = []
    with rows.open_data(source.path) as file:
        row, position, reader = -1, 0, rows.records(file, source.kind, source.delimiter)
        for cut in cuts:
            if by_size:
                position = file.seek(source.start + cut - 1)
                while (line := file.readline(1 << 20)) and (position := position + len(line)) and line[-1:] != b"\n":
                    pass
            elif row < cut - cut % _STRIDE:  # only ever forwards, which is all that gzip does well
                row, position = cut - cut % _STRIDE, file.seek(source.marks[cut // _STRIDE])
            while not by_size and row < cut:
                _, record, cells = next(reader)
                row, position = row + (cells is not None), position + len(record)
            offsets.append(position)
    return offsets


def _survey(path: str, kind: str, by_size: bool) -> Source:
    try:
        if kind == "parquet":
            return _survey_parquet(path)
        if kind != "tsv":
            return _read_through(Source(path, kind), by_size)
        try:
            return _read_through(Source(path, "csv", "\t"), by_size)
        except rows.MalformedError:  # spreadsheets quote their TSV, but to most tools a quote is just a character
            return _read_through(Source(path, "tsv", "\t"), by_size)
    except rows.MalformedError as error:
        raise OutlastError(f"{shown(path)}:{error.line}: {error}.") from None
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise OutlastError(f"{shown(path)} cannot be read ({error}). Check that it is whole.") from None


def _survey_parquet(path: str) -> Source:
    file = parquet_module().ParquetFile(path)
    source = Source(
        path, "parquet", length=file.metadata.num_rows, stop=file.metadata.num_rows, columns=file.schema_arrow
    )
    with open(path, "rb") as raw:
        while data := raw.read(1 << 20):
            source.checksum = zlib.crc32(data, source.checksum)
    return source


def _read_through(source: Source, by_size: bool) -> Source:
    with rows.open_data(source.path) as file:
        source.start = position = rows.skip_bom(file)
        if source.kind == "csv" and not source.delimiter:
            header = file.read(65536).lstrip().partition(b"\n")[0]
            unquoted = b"".join(header.split(b'"')[::2])
            source.delimiter = max(",;\t", key=lambda each: unquoted.count(each.encode()))
            file.seek(position)
        for line, record, cells in rows.records(file, source.kind, source.delimiter):
            start, position = position, position + len(record)
            source.checksum = zlib.crc32(record, source.checksum)
            if cells is None:
                source.has_blanks = True
            elif source.delimiter and source.header is None:
                if len(cells) > 1 and not any(cells[1:]):
                    raise rows.MalformedError(
                        line, "this looks like a title, not a header. Remove the lines above the header"
                    )
                source.header, source.columns, source.start = (start, position), cells, position
            else:
                _check(source, line, record, cells)
                if source.length % _STRIDE == 0:
                    source.marks.append(start)
                source.length += 1
            if by_size and position > _CHECKED_AT_LEAST:
                break
    source.stop = position
    if by_size:
        status = os.stat(source.path)
        source.stop, source.length = status.st_size, status.st_size - source.start
        source.checksum = zlib.crc32(b"%d" % status.st_mtime_ns, source.checksum)
    return source


def _check(source: Source, line: int, record: bytes, cells: list[str]) -> None:
    if source.kind == "jsonl":
        rows.check_json(line, record)
    elif source.columns is not None and len(cells) != len(source.columns):
        remedy = (
            "Put quotes around a value that holds the separator"
            if source.length
            else "If the first line is a title, remove it; if not, check the quotes"
        )
        found = plural(len(cells), "cell")
        raise rows.MalformedError(line, f"this row has {found}, but the header has {len(source.columns)}. {remedy}")
