"""From the rows that a `map`'s function returns to its output, in parts that can be saved in between."""

from __future__ import annotations

import abc
import csv
import io
import itertools
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from ...base.errors import OutlastError
from ...formats.text.rows import UNQUOTED
from .json_rows import to_json
from .shard_input import Batch


class Part(NamedTuple):
    """What one batch adds to the output."""

    data: Any
    rows: int
    size: int  # in bytes, roughly


class Writer(Protocol):
    """An output that is open."""

    def add(self, data: Any) -> None: ...

    def close(self) -> None: ...


class OutvotedError(Exception):
    """More rows have another type in a column than the one that its first rows gave it. So those were the odd ones."""

    def __init__(self, column: str, kind: Any, votes: int) -> None:
        self.column, self.kind, self.votes = column, kind, votes


class Encoding(abc.ABC):
    """One for each attempt on a shard. Only `dump`, `load` and `open` may be called from another thread."""

    name: str  # of the form in which it saves
    columns: object = None  # of all the parts so far. It is replaced when they change, and only then

    @abc.abstractmethod
    def encode(self, rows: list[Any], given: Batch) -> Part:
        """Raises TypeError or ValueError if these rows cannot be written."""

    def take_note(self, data: Any) -> None:  # noqa: B027 (plain text has no columns)
        """Of a part that an earlier attempt has saved."""

    @abc.abstractmethod
    def dump(self, parts: list[Any]) -> bytes: ...

    @abc.abstractmethod
    def load(self, saved: bytes) -> Iterator[Any]: ...

    @abc.abstractmethod
    def open(self, path: str, columns: Any) -> Writer: ...


def check_dicts(rows: list[Any]) -> None:
    if odd := set(map(type, rows)) - {dict}:
        raise TypeError(f"the function returned a row that is {odd.pop().__name__}, and a table's rows must be dicts")


class TextEncoding(Encoding):
    """JSON Lines; or lines of text, where a row that is no string becomes a line of JSON."""

    def __init__(self, is_json: bool) -> None:
        self.name, self._is_json = "JSON Lines" if is_json else "lines", is_json

    def encode(self, rows: list[Any], given: Batch) -> Part:
        if self._is_json:
            text = "\n".join([*map(to_json, rows), ""])
            data = text.encode(errors="backslashreplace")  # which is how JSON spells half of a surrogate pair
            return Part(data, len(rows), len(data))
        lines = (row.removesuffix("\n") if isinstance(row, str) else to_json(row) for row in rows)
        data = "".join(f"{line}\n" for line in lines).encode(errors="surrogateescape")
        return Part(data, data.count(b"\n"), len(data))

    def dump(self, parts: list[Any]) -> bytes:
        return b"".join(parts)

    def load(self, saved: bytes) -> Iterator[Any]:
        yield saved

    def open(self, path: str, columns: Any) -> Writer:
        return _TextWriter(path)


class _TextWriter:
    """Parts go end to end."""

    def __init__(self, path: str) -> None:
        self._file = open(path, "wb")  # noqa: SIM115 (it is closed by `close`)

    def add(self, data: Any) -> None:
        self._file.write(data)

    def close(self) -> None:
        self._file.close()


class SheetEncoding(Encoding):
    """CSV or TSV. A part is a list of rows whose cells are text."""

    name = "cells"
    columns: tuple[str, ...] = ()

    def __init__(self, delimiter: str, quoting: str) -> None:
        self._delimiter, self._is_unquoted = delimiter, quoting == UNQUOTED

    def encode(self, rows: list[Any], given: Batch) -> Part:
        check_dicts(rows)
        cells = [{str(name): _as_cell(value) for name, value in row.items()} for row in rows]
        text = "".join(each for row in cells for pair in row.items() for each in pair)
        size = len(text.encode(errors="surrogateescape"))
        if self._is_unquoted and any(each in text for each in "\t\r\n"):
            raise ValueError(
                "a value holds a tab or a line break, which TSV without quotes, like the input, cannot. "
                "Remove it, or merge into CSV or JSON Lines"
            )
        has_one_bare_column = self._is_unquoted and len(self.columns) <= 1
        if has_one_bare_column and any(len(row) <= 1 and not any(row.values()) for row in cells):
            raise ValueError(
                "a row's only value is empty, which in TSV without quotes, like the input, is no row. "
                "Add a column, or merge into CSV or JSON Lines"
            )
        self.take_note(cells)
        return Part(cells, len(rows), size)

    def take_note(self, data: Any) -> None:
        if new := [name for name in dict.fromkeys(itertools.chain(*data)) if name not in self.columns]:
            self.columns = (*self.columns, *new)

    def dump(self, parts: list[Any]) -> bytes:
        return pickle.dumps([row for part in parts for row in part])

    def load(self, saved: bytes) -> Iterator[Any]:
        yield pickle.loads(saved)

    def open(self, path: str, columns: Any) -> Writer:
        return _SheetWriter(path, columns, self._delimiter, self._is_unquoted)


def _as_cell(value: Any) -> str:
    if isinstance(value, str):
        return value
    if hasattr(value, "dtype"):
        value = (value.astype(str) if value.dtype.kind == "M" else value).tolist()
    if isinstance(value, (bytes, bytearray, set, frozenset)):
        raise TypeError(f"a row holds {type(value).__name__}, which CSV cannot. Convert it, or merge into Parquet")
    if isinstance(value, (list, tuple, dict)):
        return to_json(value)
    return "" if value is None else str(value)


class _SheetWriter(_TextWriter):
    """Under a header, with lines that end in a newline."""

    def __init__(self, path: str, names: tuple[str, ...], delimiter: str, is_unquoted: bool) -> None:
        super().__init__(path)
        self._names, self._delimiter, self._is_unquoted = names, delimiter, is_unquoted
        self._line = io.StringIO()
        self._writer = csv.writer(self._line, delimiter=delimiter)  # it quotes a CR only if its lines end with one
        if names:
            self._write([list(names)])

    def add(self, data: Any) -> None:
        if data and not self._names:
            raise OutlastError("its rows have no columns, so CSV cannot hold them. Give each row a key")
        self._write([[row.get(name, "") for name in self._names] for row in data])

    def _write(self, rows: list[list[str]]) -> None:
        super().add("".join(map(self._as_line, rows)).encode(errors="surrogateescape"))

    def _as_line(self, cells: list[str]) -> str:
        if self._is_unquoted:
            return self._delimiter.join(cells) + "\n"
        self._line.seek(0)
        self._line.truncate()
        self._writer.writerow(cells)
        return self._line.getvalue().removesuffix("\r\n") + "\n"
