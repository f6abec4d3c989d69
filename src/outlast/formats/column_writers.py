"""Writes Parquet files, Arrow files and Hugging Face datasets, a batch at a time."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from typing import Any, Protocol

from . import datasets, extras, kinds
from .columnar import BATCH_BYTES, Batch, Schema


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
    return _ArrowWriter(path, schema, as_stream)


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


class _ArrowWriter:
    """Of an Arrow stream, or of the file format, which may add to a column's dictionary but not replace it."""

    def __init__(self, path: str, schema: Schema, as_stream: bool) -> None:
        self._arrow, self._as_stream = extras.pyarrow(), as_stream
        ipc = self._arrow.ipc
        self._file = self._arrow.OSFile(path, "wb")
        options = ipc.IpcWriteOptions(emit_dictionary_deltas=not as_stream)
        self._writer = (ipc.new_stream if as_stream else ipc.new_file)(self._file, schema, options=options)
        self._dictionaries: dict[int, Any] = {}  # by the column's place

    def add(self, batch: Batch) -> None:
        self._writer.write_batch(batch if self._as_stream else self._with_growing_dictionaries(batch))

    def close(self) -> None:
        with self._file:
            self._writer.close()

    def _with_growing_dictionaries(self, batch: Batch) -> Batch:
        arrow, known, columns = self._arrow, self._dictionaries, batch.columns
        for place, column in enumerate(columns):
            if not arrow.types.is_dictionary(column.type):
                continue
            if not known.setdefault(place, column.dictionary).equals(column.dictionary):
                known[place] = arrow.concat_arrays([known[place], column.dictionary]).unique()
                indices = arrow.compute.index_in(column.dictionary, known[place]).take(column.indices)
                columns[place] = arrow.DictionaryArray.from_arrays(
                    indices.cast(column.type.index_type), known[place], ordered=column.type.ordered
                )
        return arrow.RecordBatch.from_arrays(columns, schema=batch.schema)


class _DatasetWriter(_ArrowWriter):
    """A folder with one Arrow stream, and its description."""

    def __init__(self, folder: str, schema: Schema) -> None:
        datasets.check_types(schema)
        os.makedirs(folder, exist_ok=True)
        super().__init__(os.path.join(folder, datasets.DATA_FILE), schema, as_stream=True)
        self._folder, self._schema = folder, schema

    def close(self) -> None:
        super().close()
        datasets.describe(self._folder, [datasets.DATA_FILE], self._schema)
