"""A shard's input as Python rows, and its output from the payloads that `encoding` has made."""

from __future__ import annotations

import csv
import io
import itertools
import json
import os
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from io import BufferedIOBase
from typing import Any

from ..base.errors import OutlastError
from ..formats import kinds, rows, sheets
from ..formats.streams import HEAD_BYTES, open_data
from ..protocol.plan import FILES, WHOLE, Piece
from .encoding import JSON_LINES, LINES, TABLE

Payloads = Callable[[], Iterable[bytes]]  # in order, as often as it is called
_ROWS_AT_ONCE = 1024


class ShardFiles:
    """The output's format goes by its name; without an ending, a dataset follows a dataset."""

    def __init__(self, piece: Piece, source: str, target: str) -> None:
        self._source, self._target, self._delimiter = source, target, piece["delimiter"]
        self._is_our_own = piece["format"] == WHOLE and bool(piece["delimiter"])  # a sheet that a `map` has written
        self._columnar = kinds.columnar_kind_in(source)
        named = kinds.kind_named(source) if piece["format"] == WHOLE else piece["format"]
        self._kind_in = "text" if named == FILES else named
        self._kind_out = kinds.DATASET if self._columnar and not kinds.suffix_of(target) else kinds.kind_named(target)
        self.encoding = self._kind_out if self._kind_out in (JSON_LINES, LINES) else TABLE

    def read(self) -> Iterator[Any]:
        """Lines of JSON stay bytes, until `encoding.decode`."""
        if self._columnar:
            yield from (row for file in self._open_columns() for batch in file.batches() for row in batch.to_pylist())
            return
        if os.path.isdir(self._source):
            raise OutlastError("its input is a folder, and `map` reads rows. Use `run` for this stage")
        with open_data(self._source) as file:
            if not rows.is_text(file.read(HEAD_BYTES)):
                raise OutlastError("its input is of no format that has rows. Use `run` for this stage")
            file.seek(0)
            yield from self._read_sheet(file) if self._kind_in in kinds.SHEETS else self._read_lines(file)

    def write(self, payloads: Payloads) -> None:
        if self._kind_out in kinds.COLUMNAR:
            self._write_columns(payloads)
        elif self._kind_out in kinds.SHEETS:
            self._write_sheet(payloads)
        else:
            with open(self._target, "wb") as file:
                file.writelines(payloads())

    def _read_lines(self, file: BufferedIOBase) -> Iterator[Any]:
        rows.skip_bom(file)
        lines = (record for _, record, cells in rows.records(file, self._kind_in) if cells is not None)
        if self._kind_in == "jsonl":
            return lines
        return (line.removesuffix(b"\n").removesuffix(b"\r").decode(errors="surrogateescape") for line in lines)

    def _read_sheet(self, file: BufferedIOBase) -> Iterator[dict[str, str]]:
        if self._is_our_own:
            csv.field_size_limit(rows.MAX_RECORD_BYTES)
            with open(self._source, encoding="utf-8", errors="surrogateescape", newline="") as text:
                yield from csv.DictReader(text, delimiter=self._delimiter)
            return

        def checked(sheet: sheets.Sheet) -> sheets.Sheet:
            deque(sheets.sheet_rows(file, sheet), maxlen=0)
            return sheet

        sheet = sheets.read(file, checked, "\t" if self._kind_in == "tsv" else ",", delimiter=self._delimiter)
        file.seek(0)
        rows.skip_bom(file)
        found = (cells for _, _, cells in sheets.sheet_rows(file, sheet) if cells is not None)
        header = next(found, [])
        names = [name.strip() for name in header[: sheets.filled_width(header)]]
        if len(set(names)) < len(names):
            raise OutlastError(f'its input has two columns called "{max(names, key=names.count)}". Rename one')
        for cells in found:
            row = dict(zip(names, cells))
            yield row | {f"column{at + 1}": cell for at, cell in enumerate(cells) if at >= len(names) and cell.strip()}

    def _open_columns(self) -> list[Any]:
        from ..formats import columnar, datasets

        if self._columnar == kinds.DATASET:
            return datasets.open_files(self._source)
        return [columnar.ColumnarFile(self._source, self._columnar)] if self._columnar else []

    def _write_sheet(self, payloads: Payloads) -> None:
        names: list[Any] = list(dict.fromkeys(name for row in _table_rows(payloads) for name in row))
        cells = ([_as_cell(row.get(name)) for name in names] for row in _table_rows(payloads))
        # The writer quotes a CR only if its own lines end with one.
        writer = csv.writer(_Echo(), delimiter="\t" if self._kind_out == "tsv" else ",")
        with open(self._target, "w", encoding="utf-8", errors="surrogateescape", newline="") as file:
            for row in itertools.chain([names] if names else [], cells):
                file.write(writer.writerow(row).removesuffix("\r\n") + "\n")

    def _write_columns(self, payloads: Payloads) -> None:
        from ..formats import columnar, datasets, extras, schemas

        arrow, files = extras.pyarrow(), self._open_columns()
        given = files[0].schema if files else arrow.schema([])
        try:
            found = [schemas.of_rows(chunk, given) for chunk in _chunks(payloads)]
            schema = schemas.loosely_unified(found or [given], given)
            batches = (arrow.RecordBatch.from_pylist(chunk, schema) for chunk in _chunks(payloads))
            if self._kind_out == kinds.DATASET:
                os.makedirs(self._target, exist_ok=True)
                columnar.write(
                    os.path.join(self._target, datasets.DATA_FILE), kinds.ARROW, schema, batches, as_stream=True
                )
                datasets.describe(self._target, [datasets.DATA_FILE], schema)
            else:
                columnar.write(self._target, self._kind_out, schema, batches)
        except (arrow.ArrowException, OverflowError) as error:
            raise OutlastError(
                f"its rows do not make a table ({error}). Give that column a type that Arrow has"
            ) from None


class _Echo:
    """Makes a CSV writer return each line."""

    def write(self, line: str) -> str:
        return line


def _as_cell(value: object) -> object:
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, (list, dict)) else value


def _table_rows(payloads: Payloads) -> Iterator[dict[str, Any]]:
    for payload in payloads():
        file = io.BytesIO(payload)
        while file.tell() < len(payload):
            yield from pickle.load(file)


def _chunks(payloads: Payloads) -> Iterator[list[dict[str, Any]]]:
    found = _table_rows(payloads)
    return iter(lambda: list(itertools.islice(found, _ROWS_AT_ONCE)), [])
