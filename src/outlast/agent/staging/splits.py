"""Makes a shard out of the split that describes it."""

from __future__ import annotations

import contextlib
import os
import shutil
import zlib
from collections.abc import Iterator
from io import BufferedIOBase
from typing import TYPE_CHECKING, Any

from ...base.errors import OutlastError
from ...base.io.records import write_all
from ...formats import kinds
from ...formats.compression import CHUNK, DamagedError, codec_in, codec_named, unpacked
from ...formats.text import rows
from ...formats.text.streams import open_data
from ...formats.urls import stamp_of
from ..signatures import CHANGED

# This is imported once for every shard, so it does without `protocol`, and spells out FILES and WHOLE.
if TYPE_CHECKING:
    from ...formats.arrow.columnar import Batch, Schema
    from ...protocol.plan import InputSplit


class InputChangedError(Exception):
    """An input file is not the one that the split was cut from."""

    def __init__(self, path: str) -> None:
        super().__init__(f"{path} {CHANGED}. Run again")


def extract(split: InputSplit, target: str, cache: str = "") -> None:
    """`cache` may hold copies of compressed inputs."""
    before = check_sources(split)
    try:
        if split["format"] in kinds.COLUMNAR:
            _write_columns(split, target)
        elif split["format"] == "files":
            write_list([path for path, *_ in split["parts"]], target)
        elif split["format"] == "whole":
            _copy_whole(split["parts"][0][0], target)
        else:
            _write_text(split, target, cache)
    finally:  # which also explains whatever error a change has caused
        for path, stamp in before.items():
            if stamp_of(path) != stamp:
                raise InputChangedError(path)


def check_sources(split: InputSplit) -> dict[str, tuple[int, int]]:
    """Their stamps. A file that has only been touched, or copied, is still the same."""
    stamps = {}
    for path, (size, changed_at, checksum) in split.get("sources", {}).items():
        stamps[path] = stamp_of(path)
        if stamps[path] != (size, changed_at):
            with contextlib.suppress(DamagedError):
                if stamps[path][0] == size and checksum is not None and checksum_of(path, split["format"]) == checksum:
                    continue
            raise InputChangedError(path)
    return stamps


def checksum_of(path: str, kind: str) -> int:
    is_text, checksum = kind not in (*kinds.COLUMNAR, "files"), 0
    with open_data(path) if is_text else open(path, "rb") as file:
        if is_text:
            rows.skip_bom(file)
        while data := file.read(CHUNK):
            checksum = zlib.crc32(data, checksum)
    return checksum


def write_list(paths: list[str], target: str) -> None:
    with open(target, "wb") as out:
        out.writelines(os.fsencode(path) + b"\n" for path in paths)


def _copy_whole(path: str, target: str) -> None:
    if os.path.isdir(path):
        shutil.copytree(path, target, symlinks=True)
    elif kinds.holds_text(path) and codec_in(path):  # packed for its merge, under a name that does not say so
        with open(target, "wb") as out:
            out.writelines(unpacked(path))
    else:
        shutil.copyfile(path, target)


def _write_text(split: InputSplit, target: str, cache: str) -> None:
    with open(target, "w+b") as out:
        for path, start, stop, reading in split["parts"]:
            with _open_source(split, path, cache) as source:
                if split.get("unchecked"):
                    out.writelines(_checked_json(source, path, start, stop))
                elif reading or split.get("packed") or codec_named(path):
                    out.writelines(text_of(source, start, stop, reading, split))
                elif copy_range(source, start, stop, out.fileno()) < stop:
                    raise InputChangedError(path)
            out.flush()
            end_line(out.fileno())


def _checked_json(source: BufferedIOBase, path: str, start: int, stop: int) -> Iterator[bytes]:
    """The records in a range of JSON Lines that nobody has read yet."""
    source.seek(start)
    while start < stop:
        if not (chunk := source.read(min(CHUNK, stop - start))):
            raise InputChangedError(path)
        chunk += b"" if chunk.endswith(b"\n") else source.readline(rows.MAX_RECORD_BYTES)
        try:
            yield rows.checked_json_lines(chunk)
        except rows.MalformedError as error:
            source.seek(0)
            before = sum(source.read(min(CHUNK, start - at)).count(b"\n") for at in range(0, start, CHUNK))
            raise OutlastError(f"{path}:{before + error.line}: {error}") from None
        start += len(chunk)


def _open_source(split: InputSplit, path: str, cache: str) -> BufferedIOBase:
    if cache and split.get("packed"):
        from ...formats import copies

        if os.path.exists(copy := copies.path_of(cache, path, *split["sources"][path][:2])):
            return copies.open_copy(copy)
    return open_data(path)


def text_of(source: BufferedIOBase, start: int, stop: int, reading: str, split: InputSplit) -> Iterator[bytes]:
    """A range of it. With a `reading`, without its blank rows."""
    source.seek(start)
    if reading:
        for _, record, cells in rows.records(source, reading, split["delimiter"], split.get("width", 0)):
            yield b"" if cells is None else record
            if (start := start + len(record)) >= stop:
                return
    while start < stop:
        if not (data := source.read(min(CHUNK, stop - start))):
            raise DamagedError("shorter than when it was split")
        start += len(data)
        yield data


def end_line(fd: int) -> None:
    size = os.lseek(fd, 0, os.SEEK_CUR)
    if size and os.pread(fd, 1, size - 1) != b"\n":
        write_all(fd, b"\n")


def copy_range(source: BufferedIOBase, start: int, stop: int, fd: int) -> int:
    """Of a plain file. Returns where it got to."""
    # Not every pair of filesystems can; a real error comes again below.
    with contextlib.suppress(OSError, AttributeError):
        while start < stop and (count := os.copy_file_range(source.fileno(), fd, stop - start, start)):
            start += count
    source.seek(start)
    while start < stop and (data := source.read(min(CHUNK, stop - start))):
        write_all(fd, data)
        start += len(data)
    return start


def _write_columns(split: InputSplit, target: str) -> None:
    from ...formats.arrow import writers

    kind, schema = split["format"], schema_of(split)
    is_stream = kind == kinds.ARROW and not kinds.head_of(split["schema_from"]).startswith(kinds.ARROW_FILE)
    writers.write(target, kind, schema, batches_of(split, schema), is_stream)


def schema_of(split: InputSplit) -> Schema:
    from ...formats.arrow import datasets, schemas

    schema = _open_columns(split, split["schema_from"]).schema  # first, since that may register a type
    if "schema" in split:
        return schemas.from_text(split["schema"])
    if split["format"] == kinds.DATASET:
        return datasets.with_its_features(schema, os.path.dirname(split["schema_from"]))
    return schema


def batches_of(split: InputSplit, schema: Schema) -> Iterator[Batch]:
    from ...formats.arrow import columnar, schemas

    for path, start, stop, block in split["parts"]:
        for batch in _open_columns(split, path).batches(start, stop, columnar.Block(*block or (0, 0))):
            yield schemas.conform(batch, schema, split.get("constants", {}).get(path))


def _open_columns(split: InputSplit, path: str) -> Any:
    from ...formats.arrow.columnar import ColumnarFile

    return ColumnarFile(path, split["format"], split.get("int96_unit", "ns"))
