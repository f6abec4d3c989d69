"""Writes Parquet files, Arrow files and Hugging Face datasets, a batch at a time."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from typing import Any, Protocol

from .. import extras, kinds
from . import datasets
from .columnar import BATCH_BYTES, Array, Batch, Schema
from .types import family_of

_MOST_WAITING_BYTES = 128 << 20


class ColumnWriter(Protocol):
    """Every batch must have the schema that it was opened with."""

    def add(self, batch: Batch) -> None: ...

    def close(self) -> None: ...


def open_writer(path: str, kind: str, schema: Schema, as_stream: bool = False) -> ColumnWriter:
    """`as_stream` chooses between Arrow's two formats."""
    if kind == kinds.PARQUET:
        return _ParquetWriter(path, schema)
    if kind == kinds.DATASET:
        return _DatasetWriter(path, schema)
    return (_ArrowStreamWriter if as_stream else _ArrowFileWriter)(path, schema)


def write(path: str, kind: str, schema: Schema, batches: Iterable[Batch], as_stream: bool = False) -> None:
    with contextlib.closing(open_writer(path, kind, schema, as_stream)) as writer:
        for batch in batches:
            writer.add(batch)


def size_of(batch: Batch) -> int:
    """In bytes, without dictionaries, which many batches share."""
    return sum(getattr(column, "indices", column).nbytes for column in batch.columns)


class _ParquetWriter:
    """Gathers small batches into row groups."""

    def __init__(self, path: str, schema: Schema) -> None:
        self._arrow, self._schema = extras.pyarrow(kinds.PARQUET), schema
        self._writer = self._arrow.parquet.ParquetWriter(path, schema, use_dictionary=self._worth_a_dictionary())
        self._group: list[Batch] = []
        self._group_bytes = 0

    def add(self, batch: Batch) -> None:
        self._group.append(batch)
        self._group_bytes += size_of(batch)
        if self._group_bytes >= BATCH_BYTES:
            self._write_group()

    def close(self) -> None:
        with self._writer:
            if self._group:
                self._write_group()

    def _write_group(self) -> None:
        group, self._group, self._group_bytes = self._group, [], 0
        self._writer.write_table(self._arrow.Table.from_batches(group, self._schema))

    def _worth_a_dictionary(self) -> list[str]:
        """All columns but lists of floats. Those seldom repeat, and trying takes four times as long as writing them."""
        parquet, footer = self._arrow.parquet, self._arrow.BufferOutputStream()
        parquet.ParquetWriter(footer, self._schema).close()
        columns = parquet.read_metadata(self._arrow.BufferReader(footer.getvalue())).schema
        return [
            column.path
            for column in columns
            if not (column.max_repetition_level and column.physical_type in ("FLOAT", "DOUBLE"))
        ]


class _ArrowStreamWriter:
    """Of Arrow's streaming format."""

    def __init__(self, path: str, schema: Schema) -> None:
        self._arrow = extras.pyarrow()
        self._file = self._arrow.OSFile(path, "wb")
        self._writer = self._open(schema)

    def add(self, batch: Batch) -> None:
        self._writer.write_batch(batch)

    def close(self) -> None:
        with self._file:
            self._writer.close()

    def _open(self, schema: Schema) -> Any:
        return self._arrow.ipc.new_stream(self._file, schema)


class _ArrowFileWriter(_ArrowStreamWriter):
    """This format may add to a column's dictionary, but may not replace it, nor add to one that is empty."""

    def __init__(self, path: str, schema: Schema) -> None:
        super().__init__(path, schema)
        self._dictionaries: dict[tuple[int, ...], Array] = {}  # by the places of the column, and of its parts
        self._waiting: list[Batch] = []  # for every dictionary to have a value
        self._waiting_bytes = 0

    def add(self, batch: Batch) -> None:
        self._waiting.append(batch := self._with_known_dictionaries(batch))
        self._waiting_bytes += size_of(batch)
        if all(map(len, self._dictionaries.values())) or self._waiting_bytes > _MOST_WAITING_BYTES:
            self._write_waiting()

    def close(self) -> None:
        self._write_waiting()
        super().close()

    def _open(self, schema: Schema) -> Any:
        options = self._arrow.ipc.IpcWriteOptions(emit_dictionary_deltas=True)
        return self._arrow.ipc.new_file(self._file, schema, options=options)

    def _write_waiting(self) -> None:
        waiting, self._waiting = self._waiting, []
        for batch in waiting:
            super().add(self._with_known_dictionaries(batch) if len(waiting) > 1 else batch)

    def _with_known_dictionaries(self, batch: Batch) -> Batch:
        columns = [self._reindexed(column, (place,)) for place, column in enumerate(batch.columns)]
        return self._arrow.RecordBatch.from_arrays(columns, schema=batch.schema)

    def _reindexed(self, array: Array, places: tuple[int, ...]) -> Array:
        arrow, kind = self._arrow, array.type
        if arrow.types.is_dictionary(kind):
            known: Array = self._dictionaries.setdefault(places, array.dictionary)
            if known.equals(array.dictionary):
                return array
            known = self._dictionaries[places] = arrow.concat_arrays([known, array.dictionary]).unique()
            indices = arrow.compute.index_in(array.dictionary, known).take(array.indices).cast(kind.index_type)
            return arrow.DictionaryArray.from_arrays(indices, known, ordered=kind.ordered)
        if "dictionary<" not in str(kind) or family_of(kind) not in ("dicts", "lists", "maps"):
            return array
        array = arrow.concat_arrays([array])  # so that it starts where its buffers do
        inner = map(array.field, range(kind.num_fields)) if arrow.types.is_struct(kind) else [array.values]
        children = [self._reindexed(each, (*places, place)) for place, each in enumerate(inner)]
        return arrow.Array.from_buffers(kind, len(array), array.buffers()[: kind.num_buffers], children=children)


class _DatasetWriter(_ArrowStreamWriter):
    """A folder with one Arrow stream, and its description."""

    def __init__(self, folder: str, schema: Schema) -> None:
        datasets.check_types(schema)
        os.makedirs(folder, exist_ok=True)
        super().__init__(os.path.join(folder, datasets.DATA_FILE), schema)
        self._folder, self._schema = folder, schema

    def close(self) -> None:
        super().close()
        datasets.describe(self._folder, [datasets.DATA_FILE], self._schema)
