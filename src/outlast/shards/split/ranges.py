"""Finds where each shard begins and ends. Nothing is copied: a shard is a list of ranges in the input files."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import os
import zlib
from collections.abc import Sequence
from io import BufferedIOBase
from typing import Any, NamedTuple

from ...base.errors import OutlastError
from ...base.io.records import Json
from ...formats import kinds
from ...formats.arrow import datasets, schemas
from ...formats.compression import CHUNK
from ...formats.text import rows
from ...formats.text.streams import is_direct, open_data
from ...formats.text.textfile import shown
from ...formats.urls import for_each, is_url, stamp_of
from ...protocol.plan import InputSplit, Shards
from . import survey
from .finding import Input, add_partitions
from .survey import Source, naming_faults

# A larger input of plain lines is cut by size, at line ends, without being read through.
READ_THROUGH_BYTES = 256 << 20


class Split(NamedTuple):
    """An input cut into shards. The checksum changes when its content does."""

    splits: list[InputSplit]
    checksum: int
    warnings: Sequence[str] = ()


class _Surveyed(NamedTuple):
    """An input's files, and what all of its splits have in common."""

    sources: list[Source]
    common: InputSplit
    constants: dict[str, Json]
    by_size: bool = False


def kind_of(found: Input) -> str:
    if found.is_dataset:
        return kinds.DATASET
    kind, *others = for_each(found.paths, _kind_of_file)
    for path in (path for path, own in zip(found.paths[1:], others, strict=True) if own != kind):
        raise OutlastError(f"{shown(path)} is not of the same format as {shown(found.paths[0])}. Narrow the pattern.")
    return kind


def _kind_of_file(path: str) -> str:
    with naming_faults(path):
        return kinds.columnar_kind_in(path) or kinds.kind_named(path)


def _first_files(found: Input, limit: int) -> Input:
    """As many as hold that many rows."""
    rows, paths = 0, list[str]()
    for path in found.paths:
        kind = kind_of(found._replace(paths=[path]))
        source = (
            survey.survey_columns(path, kind, True)
            if kind in kinds.COLUMNAR
            else survey.survey_text(path, kind, False, most_rows=limit)
        )
        rows, paths = rows + source.length, [*paths, path]
        if rows >= limit:
            break
    return found._replace(paths=paths)


def suffix_of(found: Input) -> str:
    """The suffix that the input's shards get."""
    kind, path = kind_of(found._replace(paths=found.paths[:1])), found.paths[0]
    if kind == kinds.DATASET:
        return ""
    return kinds.suffix_of(path) if kind == kinds.kind_named(path) else f".{kind}"


def split(found: Input, shards: Shards, most: int) -> Split:
    limit = shards.get("limit", 0)
    found = _first_files(found, limit) if limit else found
    kind = kind_of(found)
    surveyed = _survey_columns(found, kind, limit) if kind in kinds.COLUMNAR else _survey_text(found, kind, shards)
    sources, common, constants, by_size = surveyed
    bounds = _bounds(sources, shards, most)
    is_read_whole = not (by_size or limit or is_url(found.paths[0]))  # an object is known by its version
    first = next((source for source in sources if source.header), None)
    header = [[first.path, *first.header, False]] if first and first.header else []
    by_path, splits = {source.path: source for source in sources}, list[InputSplit]()
    for (start, stop), parts in zip(itertools.pairwise(bounds), _parts(sources, bounds, by_size), strict=True):
        split: InputSplit = {**common, "parts": header + parts}
        own = [by_path[path] for path, *_ in split["parts"]]
        split["sources"] = {each.path: [*each.stamp, each.checksum if is_read_whole else None] for each in own}
        if not by_size:
            split["rows"] = stop - start
        if any(each.is_packed for each in own):
            split["packed"] = True
        if constants:
            split["constants"] = {each.path: constants[each.path] for each in own}
        if not limit or start < limit:
            splits.append(split)
    contents: list[object] = [(source.length, source.checksum) for source in sources]
    contents += [limit] * bool(limit)
    contents += [*constants.values(), *filter(None, [common.get("int96_unit")])]
    # Whether such rows count decides where shards end, so shards that were cut without them must not be reused.
    contents += [source.first_empty_line for source in sources if source.first_empty_line]
    warnings = [
        f"{shown(source.path)}:{source.first_empty_line}: this row has only empty values. It is passed on, as are "
        "any others like it. Remove them if they are not data."
        for source in sources
        if source.first_empty_line
    ]
    return Split(splits, zlib.crc32(repr(contents).encode()), warnings[:1])


def _survey_text(found: Input, kind: str, shards: Shards) -> _Surveyed:
    by_size = (
        "count" in shards
        and not (shards.get("keeps_rows") or shards.get("incremental"))
        and kind in ("jsonl", "text")
        and sum(stamp_of(path, as_listed=True)[0] for path in found.paths) > READ_THROUGH_BYTES
        and all(map(is_direct, found.paths))
    )
    common = InputSplit(format=kind, suffix=suffix_of(found), delimiter="", parts=[])
    if kind in kinds.SHEETS:
        sources = _survey_sheets(found.paths, kind, shards.get("limit", 0))
        if first := next((source for source in sources if source.columns), None):
            common.update({"delimiter": first.delimiter, "reading": first.reading, "width": len(first.columns or ())})
        return _Surveyed(sources, common, {})
    sources = for_each(
        found.paths, lambda path: survey.survey_text(path, kind, by_size, most_rows=shards.get("limit", 0))
    )
    if by_size and kind == "jsonl":
        common["unchecked"] = True
    return _Surveyed(sources, common, {}, by_size)


def _survey_sheets(paths: list[str], kind: str, limit: int) -> list[Source]:
    """A shard may span files, so all must have the same columns, and be read in the same way."""
    sources: list[Source] = []
    first = None
    for path in paths:
        # A lone column's separator is only a guess, so later files are read by the first one's.
        delimiter = first.delimiter if first and first.columns and len(first.columns) == 1 else ""
        sources.append(source := survey.survey_text(path, kind, False, delimiter, most_rows=limit))
        first = first or (source if source.columns else None)
    sources = _read_alike(sources, kind)
    filled = [source for source in sources if source.columns]
    for source in filled:
        if (source.columns, source.delimiter) != (filled[0].columns, filled[0].delimiter):
            raise OutlastError(
                f"{shown(source.path)}:1: its columns differ from those of {shown(filled[0].path)}. Make them agree."
            )
    return sources


def _read_alike(sources: list[Source], kind: str) -> list[Source]:
    by_reading = {source.reading: source for source in sources if source.columns}
    if len(by_reading) <= 1:
        return sources
    for reading in (each for each in (rows.UNQUOTED, rows.SPACED, rows.QUOTED) if each in by_reading):
        with contextlib.suppress(OutlastError):
            again = [
                each
                if each.reading == reading
                else survey.survey_text(each.path, kind, False, each.delimiter, reading, each.most_rows)
                for each in sources
            ]
            if all(each.reading == reading for each in again):
                return again
    one, other, *_ = by_reading.values()
    raise OutlastError(
        f"{shown(other.path)}: its values are not quoted as those of {shown(one.path)} are. Save them in the same way."
    )


def _survey_columns(found: Input, kind: str, limit: int) -> _Surveyed:
    sources = for_each(found.paths, lambda path: survey.survey_columns(path, kind, is_trial=bool(limit)))
    common = InputSplit(format=kind, suffix=suffix_of(found), delimiter="", parts=[])
    if any(source.file.int96_unit == "us" for source in sources):
        common["int96_unit"] = "us"
    for source in sources:
        with naming_faults(source.path):
            source.file = source.file.in_unit(common.get("int96_unit", "ns"))
            if found.is_dataset:
                source.file.schema = datasets.with_its_features(source.file.schema, os.path.dirname(source.path))
    # The types of a file without rows are a guess.
    filled = [source.file for source in sources if source.length] or [sources[0].file]
    try:
        schema = schemas.unified(filled)
    except schemas.SchemaMismatchError as error:
        raise OutlastError(f"{error}. Make them agree, or narrow the input.") from None
    schema, constants = add_partitions(schema, found.paths, found.root)
    common["schema_from"] = filled[0].path
    if schema is not filled[0].schema or (found.is_dataset and not kinds.is_dataset(os.path.dirname(filled[0].path))):
        common["schema"] = schemas.to_text(schema)
    return _Surveyed(sources, common, constants)


def _bounds(sources: list[Source], shards: Shards, most: int) -> list[int]:
    """Where each shard begins, and the last ends, in rows of the whole input; or in bytes, if it is cut by size."""
    total = sum(source.length for source in sources)
    if total == 0:
        raise OutlastError(f"{shown(sources[0].path)}:1: there are no records to split. Check the input.")
    if limit := min(shards.get("limit", 0), total):  # the rest is one more shard, which is then left out
        return sorted({*range(0, limit, shards["rows"]), limit, total})
    if "count" in shards:
        each, extra = divmod(total, shards["count"])
        return [shard * each + min(shard, extra) for shard in range(shards["count"] + 1)]
    lengths = [source.length for source in sources] if shards.get("incremental") else [total]
    spans = [
        range(start, stop, shards["rows"]) for start, stop in itertools.pairwise([0, *itertools.accumulate(lengths)])
    ]
    if sum(map(len, spans)) > most:
        raise OutlastError(
            f"{shown(sources[0].path)}: {total:,} rows make more than the limit of {most:,} shards. Raise `rows`."
        )
    return [*itertools.chain(*spans), total]


def _parts(sources: list[Source], bounds: list[int], by_size: bool) -> list[list[list[Any]]]:
    """Each shard's ranges of the files, as in `InputSplit.parts`."""
    parts: list[list[list[Any]]] = [[] for _ in bounds[1:]]
    before = 0
    for source in sources:
        first, last = bisect.bisect_right(bounds, before) - 1, bisect.bisect_left(bounds, before + source.length)
        cuts = [bound - before for bound in bounds[first + 1 : last]]
        if source.length:
            offsets = [source.start, *_offsets(source, cuts, by_size), source.stop]
            for shard, (start, stop) in enumerate(itertools.pairwise(offsets), first):
                if start < stop:
                    parts[shard].append([source.path, start, stop, _way_in(source, start)])
        before += source.length
    return parts


def _way_in(source: Source, start: int) -> Any:
    """A part's last item: for text with blank rows, its reading; for columns, the block to begin at."""
    if source.file is None:
        return source.has_blanks and source.reading
    block = bisect.bisect_right(source.marks, start) - 1
    return [block, source.marks[block]]


def _offsets(source: Source, cuts: list[int], by_size: bool) -> list[int]:
    """The cuts as a split's parts give them: in rows for a columnar file, and in bytes for text."""
    if source.file or not cuts:
        return cuts
    with naming_faults(source.path), open_data(source.path) as file:
        if by_size:
            return [_next_line_start(file, source.start + cut) for cut in cuts]
        return _row_starts(file, source, cuts)


def _next_line_start(file: BufferedIOBase, offset: int) -> int:
    """The first at or after the offset; or else the end of the file."""
    position = file.seek(offset - 1)
    while line := file.readline(CHUNK):
        position += len(line)
        if line.endswith(b"\n"):
            break
    return position


def _row_starts(file: BufferedIOBase, source: Source, cuts: list[int]) -> list[int]:
    """The offset of each of these rows, found by reading on from the last mark before it."""
    offsets, records = [], rows.records(file, source.reading, source.delimiter, len(source.columns or ()))
    row, position = -1, 0
    for cut in cuts:
        marked_row = cut - cut % survey.STRIDE
        if row < marked_row:  # only ever forwards, which is all that a compressed file does well
            row, position = marked_row, file.seek(source.marks[cut // survey.STRIDE])
        while row < cut:
            if (found := next(records, None)) is None:
                raise OutlastError(
                    f"{shown(source.path)} changed while it was being split. Run again once it is whole."
                )
            _, record, cells = found
            row += cells is not None
            position += len(record)
        offsets.append(position)
    return offsets
