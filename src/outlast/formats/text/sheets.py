"""CSV and TSV as people really save them: the header and the quoting. One file has one reading."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from ...base.text import plural
from .delimiters import SAMPLE_BYTES, TOP_ROWS, delimiter_of, is_name, is_padded, may_be_one_column
from .rows import QUOTED, SPACED, UNQUOTED, MalformedError, SheetRecord, TextRecord, is_blank, sheet_records, skip_bom

T = TypeVar("T")

_NEEDS_QUOTES = re.compile(r'^$|^\s|\s$|[\t\r\n",;#\\]')  # to one writer or another
_SECTION = re.compile(rb"\[[A-Z][\w ]*\][,;|\s]*")


class Sheet(NamedTuple):
    """One way to read a file."""

    delimiter: str
    reading: str
    first_line: int  # what is above it declares the separator
    key: Sequence[str]  # names that the header holds, if any are known
    is_data: bool  # its cells are passed on exactly. Those of a table are trimmed, and its empty rows dropped
    objection: Callable[[str, list[str]], str | None] | None = None  # to a record, which rules this reading out


class RaggedError(MalformedError):
    """A row that is not as wide as the header, when the file is read as `sheet`."""

    def __init__(self, line: int, cause: str, sheet: Sheet) -> None:
        super().__init__(line, cause)
        self.sheet = sheet


class AmbiguousError(MalformedError):
    """Rows that can be taken in two ways, so that no other reading is tried."""


def read_table(file: io.BufferedIOBase, take: Callable[[Sheet], T], usual: str, key: Sequence[str]) -> T:
    """What `take` makes of the first reading in which it finds no fault. `usual` is the separator that wins a tie."""
    start, sample = _sample(file)
    sheet = _first_guess(sample, usual)._replace(key=key, is_data=False)
    return _first_sound(file, start, take, _for_padded_cells(sheet))


def read_data(
    file: io.BufferedIOBase, take: Callable[[Sheet], T], usual: str, delimiter: str = "", reading: str = ""
) -> T:
    """The same for rows that must come out as they went in. Its `delimiter` or `reading` may be known."""
    start, sample = _sample(file)
    sheet = _first_guess(sample, usual, delimiter)
    if not delimiter and sheet.first_line == 1 and may_be_one_column(sample, usual, sheet.delimiter):
        raise AmbiguousError(
            1,
            f'this is either a title above a table with "{sheet.delimiter}", or the name of its only column. '
            "Remove it, or put quotes around the values below it",
        )
    header, is_quoted = _header_as_typed(file, start, sheet)
    ways = _for_padded_cells(sheet) if is_padded(header) else _for_exact_cells(sheet, is_quoted)
    return _first_sound(file, start, take, [way for way in ways if reading in ("", way.reading)] or ways)


def _sample(file: io.BufferedIOBase) -> tuple[int, str]:
    """Where the text starts, and its first lines."""
    start = skip_bom(file)
    head = file.read(SAMPLE_BYTES)
    sample = (head[: head.rfind(b"\n") + 1] if len(head) == SAMPLE_BYTES else head) or head
    return start, sample.decode(errors="replace")


def _first_guess(sample: str, usual: str, delimiter: str = "") -> Sheet:
    declared = re.match(r'"?sep=([\t -~])"?\r*\n', sample)
    delimiter = delimiter or (declared[1] if declared else delimiter_of(sample, usual))
    return Sheet(delimiter, QUOTED, 2 if declared else 1, (), is_data=True)


def _header_as_typed(file: io.BufferedIOBase, start: int, sheet: Sheet) -> tuple[list[str], bool]:
    """Its cells with their spaces, and whether it has quotes."""
    for reading in (QUOTED, UNQUOTED):
        file.seek(start)
        with contextlib.suppress(MalformedError, StopIteration):
            found = _without_title(sheet_records(file, reading, sheet.delimiter), sheet)
            return next((cells, b'"' in record) for _, record, cells in found if cells)
    return [], False


def _for_padded_cells(sheet: Sheet) -> list[Sheet]:
    readings = (SPACED, QUOTED, UNQUOTED) if sheet.delimiter == "\t" else (SPACED, QUOTED)
    return [sheet._replace(reading=reading) for reading in readings]


def _for_exact_cells(sheet: Sheet, has_quoted_header: bool) -> list[Sheet]:
    """Spreadsheets quote their TSV, but to most tools a quote in one is just a character."""
    spaced = sheet._replace(reading=SPACED, objection=functools.partial(_would_lose_an_indent, sheet.delimiter))
    if sheet.delimiter != "\t":
        return [sheet, spaced]
    unquoted = sheet._replace(reading=UNQUOTED)
    if has_quoted_header:
        return [sheet, spaced, unquoted]
    return [sheet._replace(objection=_has_quotes_of_its_own), unquoted, sheet, spaced]


def _has_quotes_of_its_own(record: str, cells: list[str]) -> str | None:
    """Whether it has a quote that no writer of quoted TSV would have put there, or left as it is."""
    if '"' not in record:
        return None
    typed = record.rstrip("\r\n").split("\t")
    for cell in cells:
        is_bare = '"' in cell and '"' + cell.replace('"', '""') + '"' not in record
        if is_bare or (f'"{cell}"' in typed and not _NEEDS_QUOTES.search(cell)):
            return "a quote here is part of a value"
    return None


def _would_lose_an_indent(delimiter: str, record: str, _cells: list[str]) -> str | None:
    if re.search(rf"(^|{re.escape(delimiter)}) {{2,}}[^ \"\r\n]", record):
        return "a value here starts with spaces, and others have a space before their quote. Remove those spaces"
    return None


def _first_sound(file: io.BufferedIOBase, start: int, take: Callable[[Sheet], T], ways: list[Sheet]) -> T:
    faults = []
    for sheet in ways:
        file.seek(start)
        try:
            return take(sheet)
        except AmbiguousError:
            raise
        except MalformedError as fault:
            faults.append(fault)
    raise max(faults, key=lambda fault: fault.line)


def sheet_rows(file: io.BufferedIOBase, sheet: Sheet, strict: bool = True) -> Iterator[TextRecord]:
    """Every record. The first with cells is the header, since a title counts as blank."""
    header: list[str] = []
    doubtful_line = None
    for line, record, cells in _without_title(sheet_records(file, sheet.reading, sheet.delimiter), sheet):
        if is_blank(record, cells, len(header) if sheet.is_data else 0):
            yield line, record, None
            continue
        if not header:
            header = cells
        else:
            if record[:1] == b"[" and len(header) > 1 and _SECTION.fullmatch(record):
                raise AmbiguousError(
                    line, f"{cells[0]} begins another section. Remove it and its rows; or, if it is a value, quote it"
                )
            if strict and (len(cells) != len(header) or cells[0] == header[0]):
                _check(line, cells, header, sheet)
            if sheet.objection and (why := sheet.objection(record.decode(errors="surrogateescape"), cells)):
                raise MalformedError(line, why)
            if not doubtful_line and sheet.delimiter == "\t" and _may_be_several_rows(record, len(header)):
                doubtful_line = line
        yield line, record, cells
    if doubtful_line:
        raise AmbiguousError(
            doubtful_line,
            "a quote here joins lines that are each a whole row, so the file can be read in two ways. Save it "
            "as CSV or JSON Lines, or remove the quote",
        )


def width_complaint(cells: list[str], header: list[str]) -> str | None:
    """Empty cells at the end, which spreadsheets add and drop, do not count."""
    if filled_width(cells) <= len(header) and len(cells) >= filled_width(header):
        return None
    remedy = "Put quotes around a value that holds the separator" if len(cells) > len(header) else "Fill it in"
    return f"this row has {plural(len(cells), 'cell')}, but the header has {len(header)}. {remedy}"


def filled_width(cells: list[str]) -> int:
    return max((place for place, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _check(line: int, cells: list[str], header: list[str], sheet: Sheet) -> None:
    if complaint := width_complaint(cells, header):
        raise RaggedError(line, complaint + ". If the first line is a title, remove it" * (len(header) == 1), sheet)
    if cells == header and filled_width(header) > 1:
        raise RaggedError(line, "the header is repeated here. Remove this row", sheet)


def _may_be_several_rows(record: bytes, width: int) -> bool:
    """Whether a quoted record of TSV spans lines that each have the header's width."""
    if record.count(b"\n") <= record.endswith(b"\n"):
        return False
    return all(line.count(b"\t") == width - 1 for line in record.split(b"\n") if line.strip(b"\r"))


def _without_title(found: Iterator[SheetRecord], sheet: Sheet) -> Iterator[SheetRecord]:
    """The records above the header are left with no cells."""
    top: list[SheetRecord] = []
    filled: list[tuple[int, list[str]]] = []
    for line, record, cells in found:
        top.append((line, record, cells))
        if line >= sheet.first_line and not is_blank(record, cells) and filled_width(cells):
            filled.append((line, [cell.strip() for cell in cells]))
        if len(filled) == TOP_ROWS:
            break
    header_line = filled[_header_place([cells for _, cells in filled], sheet.key)][0] if filled else len(top) + 1
    return itertools.chain(((line, record, cells if line >= header_line else []) for line, record, cells in top), found)


def _header_place(top: list[list[str]], key: Sequence[str]) -> int:
    """Past any title. Without a key to look for, only a row with one cell above wider rows is taken for one."""
    if key and (keyed := [place for place, cells in enumerate(top) if set(key) <= set(cells)]):
        return keyed[0]
    if len(top[0]) == 1 and is_name(top[0][0]):
        return 0  # as likely the name of a lone column whose values hold the separator
    if top[0][:-1] == [""]:
        return 0  # R and pandas leave their column of row names without a name
    for place, cells in enumerate(top[:-1]):
        if sum(map(bool, cells)) > 1:
            is_header = all(is_name(cell) for cell in cells if cell)
            return place if is_header and all(filled_width(row) > 1 for row in top[place : place + 2]) else 0
    return 0
