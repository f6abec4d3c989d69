"""A shard's input as rows for a `map`."""

from __future__ import annotations

import functools
import os
import pickle
from collections import deque
from collections.abc import Iterator
from io import BufferedIOBase
from typing import TYPE_CHECKING, Any, NamedTuple

from ...base.errors import OutlastError
from ...formats import kinds
from ...formats.text import rows, sheets
from ...formats.text.streams import HEAD_BYTES, open_data
from ...protocol.plan import FILES, WHOLE, InputSplit

if TYPE_CHECKING:
    from ...formats.arrow.columnar import ColumnarFile, Schema


class ArrowRow(NamedTuple):
    """A row of Parquet or Arrow, and where its values came from."""

    values: dict[str, Any]
    source: Any  # a record batch
    place: int


class Batch(NamedTuple):
    """Rows that follow each other, from this place in the shard."""

    start: int
    rows: list[Any]

    def parts(self, is_row_by_row: bool) -> list[Batch]:
        """Its halves; or its single rows, where each failure costs a loading."""
        step = 1 if is_row_by_row else (len(self.rows) + 1) // 2
        return [Batch(self.start + at, self.rows[at : at + step]) for at in range(0, len(self.rows), step)]


def pickled(rows: list[Any]) -> bytes:
    return pickle.dumps(for_the_function(rows), pickle.HIGHEST_PROTOCOL)


def for_the_function(rows: list[Any]) -> list[Any]:
    return [row.values for row in rows] if isinstance(rows[0], ArrowRow) else rows


class ShardInput:
    """The file, or the dataset, that was extracted for a split."""

    def __init__(self, split: InputSplit, path: str) -> None:
        self._split, self._path = split, path
        self.columnar_kind = kinds.columnar_kind_in(path)
        named = kinds.kind_named(path) if split["format"] == WHOLE else split["format"]
        self._kind = "text" if named == FILES else named

    @property
    def schema(self) -> Schema | None:
        return self._files[0].schema if self.columnar_kind and self._files else None

    def read(self) -> Iterator[Any]:
        """Lines of JSON stay bytes, until `json_rows.decode`."""
        if self.columnar_kind:
            yield from self._read_columns()
            return
        if os.path.isdir(self._path):
            raise OutlastError("its input is a folder, and `map` reads rows. Use `run` for this stage")
        with open_data(self._path) as file:
            if not rows.is_text(file.read(HEAD_BYTES)):
                raise OutlastError("its input is not in a format that has rows. Use `run` for this stage")
            file.seek(0)
            yield from self._read_sheet(file) if self._kind in kinds.SHEETS else self._read_lines(file)

    @functools.cached_property
    def _files(self) -> list[ColumnarFile]:
        from ...formats.arrow import columnar, datasets

        if self.columnar_kind == kinds.DATASET:
            return datasets.open_files(self._path)
        return [columnar.ColumnarFile(self._path, self.columnar_kind or "")]

    def _read_columns(self) -> Iterator[ArrowRow]:
        from ...formats.arrow.types import NO_COLUMNS
        from .arrow.values import values_of

        for file in self._files:
            _check_names(file.schema.names)
            names = [name for name in file.schema.names if name != NO_COLUMNS]
            for batch in file.batches():
                columns = [values_of(batch.column(name)) for name in names]
                for place, *values in zip(range(len(batch)), *columns):
                    yield ArrowRow(dict(zip(names, values)), batch, place)

    def _read_lines(self, file: BufferedIOBase) -> Iterator[Any]:
        rows.skip_bom(file)
        lines = (record for _, record, cells in rows.records(file, self._kind) if cells is not None)
        if self._kind == "jsonl":
            return lines
        return (line.removesuffix(b"\n").removesuffix(b"\r").decode(errors="surrogateescape") for line in lines)

    def _read_sheet(self, file: BufferedIOBase) -> Iterator[dict[str, str]]:
        split, found = self._split, self._cells(file)
        names = next(found, [])
        if not (split["format"] == WHOLE and "reading" in split):  # a `map` has written that one, as it meant it
            names = [name.strip() for name in names[: sheets.filled_width(names)]]
        _check_names(names)
        for cells in found:
            row = dict(zip(names, cells))
            yield row | {f"column{at + 1}": cell for at, cell in enumerate(cells) if at >= len(names) and cell.strip()}

    def _cells(self, file: BufferedIOBase) -> Iterator[list[str]]:
        """From the header on. How to read them is known, except for the output of a script."""
        if reading := self._split.get("reading"):
            return (cells for _, _, cells in rows.sheet_records(file, reading, self._split["delimiter"]) if cells)

        def checked(sheet: sheets.Sheet) -> sheets.Sheet:
            deque(sheets.sheet_rows(file, sheet), maxlen=0)
            return sheet

        sheet = sheets.read_data(file, checked, "\t" if self._kind == "tsv" else ",", self._split["delimiter"])
        file.seek(0)
        rows.skip_bom(file)
        return (cells for _, _, cells in sheets.sheet_rows(file, sheet) if cells is not None)


def _check_names(names: list[str]) -> None:
    if len(set(names)) < len(names):
        raise OutlastError(f'its input has two columns called "{max(names, key=names.count)}". Rename one')
