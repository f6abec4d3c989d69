"""`shards.incremental`: a shard is known by its rows, and keeps its number when others come and go."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
from collections.abc import Iterator, Mapping
from io import BufferedIOBase
from typing import Any

from ...agent.staging.splits import batches_of, schema_of, text_of
from ...formats import extras, kinds
from ...formats.arrow.columnar import BATCH_ROWS, Batch
from ...formats.arrow.schema_metadata import features_of
from ...formats.text.streams import open_data
from ...protocol.plan import FILES, InputSplit
from . import files
from .survey import naming_faults

_DIGEST_BYTES = 6  # JSON holds these exactly


def digests(splits: list[InputSplit], folder: str) -> list[int]:
    """Of each split's content. They serve as the shards' layouts."""
    found = []
    with contextlib.closing(_OpenFiles()) as opened:
        for split in splits:
            digest = hashlib.sha256()
            with naming_faults(split["parts"][-1][0] if split["parts"] else folder):
                for chunk in _content(split, folder, opened):
                    digest.update(chunk)
            found.append(int.from_bytes(digest.digest()[:_DIGEST_BYTES], "big"))
    return found


def numbers(layouts: list[int], earlier: Mapping[int, int | None]) -> list[int]:
    """Each shard's number: that of an earlier one with its layout, or else its place, or else the least free one.

    `earlier` has the layout of each number that is in use.
    """
    holders: dict[int | None, list[int]] = {}
    for number in sorted(earlier, reverse=True):
        holders.setdefault(earlier[number], []).append(number)
    kept = [holders[layout].pop() if holders.get(layout) else None for layout in layouts]
    taken = set(kept)
    kept = [place if number is None and place not in taken else number for place, number in enumerate(kept)]
    taken = set(kept)
    free = (number for number in itertools.count() if number not in taken)
    return [next(free) if number is None else number for number in kept]


class _OpenFiles:
    """Keeps the latest file open, so that a compressed one is unpacked once for all of its splits."""

    def __init__(self) -> None:
        self._path = ""
        self._file: BufferedIOBase | None = None
        self.header = b""

    def get(self, path: str) -> BufferedIOBase:
        if self._file is None or path != self._path:
            self.close()
            self._path, self._file = path, open_data(path)
        return self._file

    def close(self) -> None:
        if self._file:
            self._file.close()


def _content(split: InputSplit, folder: str, opened: _OpenFiles) -> Iterator[bytes]:
    if split["format"] == FILES:
        yield files.contents(split, folder)
    elif split["format"] in kinds.COLUMNAR:
        yield from _columns(split)
    else:
        for place, (path, start, stop, reading) in enumerate(split["parts"]):
            if place == 0 and split["delimiter"]:
                opened.header = opened.header or b"".join(text_of(opened.get(path), start, stop, "", split))
                yield opened.header
                continue
            last = b""
            for chunk in text_of(opened.get(path), start, stop, reading, split):
                last = chunk or last
                yield chunk
            yield b"" if last.endswith(b"\n") else b"\n"


def _columns(split: InputSplit) -> Iterator[bytes]:
    """The same for the same rows, however the files hold them."""
    arrow, schema = extras.pyarrow(), schema_of(split)
    yield repr(([(field.name, str(field.type)) for field in schema], features_of(schema))).encode()
    plain = arrow.schema([(field.name, _without_dictionary(field.type)) for field in schema])
    waiting = plain.empty_table()
    for batch in batches_of(split, schema):
        waiting = arrow.concat_tables([waiting, arrow.Table.from_batches([batch]).cast(plain)])
        while len(waiting) >= BATCH_ROWS:
            yield from _serialized(waiting.slice(0, BATCH_ROWS))
            waiting = waiting.slice(BATCH_ROWS)
    yield from _serialized(waiting)


def _without_dictionary(kind: Any) -> Any:
    return kind.value_type if extras.pyarrow().types.is_dictionary(kind) else kind


def _serialized(table: Batch) -> Iterator[bytes]:
    """The rows are copied first, since a slice would bring along bytes of its neighbours."""
    if len(table):
        for batch in table.combine_chunks().take(list(range(len(table)))).to_batches():
            yield batch.serialize().to_pybytes()
