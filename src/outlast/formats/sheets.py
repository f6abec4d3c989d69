"""CSV and TSV as people really save them: the separator, the header and the quoting. One file, one meaning."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from ..base.text import plural
from .rows import QUOTED, SPACED, UNQUOTED, MalformedError, TextRecord, records, skip_bom

T = TypeVar("T")

_DELIMITERS = (",", "\t", ";", "|")
_SAMPLE_BYTES = 100_000
_TOP_ROWS = 30  # among which the header is
_SECTION = re.compile(rb"\[[A-Z][\w ]*\][,;|\s]*")


class Sheet(NamedTuple):
    """One way to read a file."""

    delimiter: str
    reading: str
    first_line: int  # what is above it declares the separator
    key: Sequence[str]  # names that the header holds, if any are known


class RaggedError(MalformedError):
    """A row that is not as wide as the header, when the file is read as `sheet`."""

    def __init__(self, line: int, cause: str, sheet: Sheet) -> None:
        super().__init__(line, cause)
        self.sheet = sheet


class AmbiguousError(MalformedError):
    """Rows that can be taken in two ways, so that no other reading is tried."""


def read(
    file: io.BufferedIOBase, take: Callable[[Sheet], T], usual: str, key: Sequence[str] = (), delimiter: str = ""
) -> T:
    """What `take` makes of the first reading in which it finds no fault. `usual` is the separator that wins a tie."""
    start = skip_bom(file)
    head = file.read(_SAMPLE_BYTES)
    sample = (head[: head.rfind(b"\n") + 1] if len(head) == _SAMPLE_BYTES else head) or head
    text = sample.decode(errors="replace")
    declared = re.match(r'"?sep=([\t -~])"?\r*\n', text)
    delimiter = delimiter or (declared[1] if declared else _delimiter_of(text, usual))
    faults = []
    # Spreadsheets quote their TSV, but to most tools a quote in one is just a character.
    readings = (SPACED, QUOTED, UNQUOTED) if delimiter == "\t" else (SPACED, QUOTED)
    for reading in readings:
        file.seek(start)
        try:
            return take(Sheet(delimiter, reading, 2 if declared else 1, key))
        except AmbiguousError:
            raise
        except MalformedError as fault:
            faults.append(fault)
    raise max(faults, key=lambda fault: fault.line)


def sheet_rows(file: io.BufferedIOBase, sheet: Sheet, strict: bool = True) -> Iterator[TextRecord]:
    """Every record. The first with cells is the header, since a title counts as blank."""
    found = records(file, sheet.reading, sheet.delimiter)
    header: list[str] = []
    doubtful_line = None
    for line, record, cells in _without_title(found, sheet):
        if cells is not None and not header:
            header = cells
        elif cells is not None:
            if record[:1] == b"[" and len(header) > 1 and _SECTION.fullmatch(record):
                raise AmbiguousError(
                    line, f"{cells[0]} begins another section. Remove it and its rows; or, if it is a value, quote it"
                )
            if strict and (len(cells) != len(header) or cells[0] == header[0]):
                _check(line, cells, header, sheet)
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


def _without_title(found: Iterator[TextRecord], sheet: Sheet) -> Iterator[TextRecord]:
    top: list[TextRecord] = []
    filled: list[tuple[int, list[str]]] = []
    for line, record, cells in found:
        top.append((line, record, cells))
        if line >= sheet.first_line and cells and filled_width(cells):
            filled.append((line, [cell.strip() for cell in cells]))
        if len(filled) == _TOP_ROWS:
            break
    header_line = filled[_header_place([cells for _, cells in filled], sheet.key)][0] if filled else len(top) + 1
    return itertools.chain(
        ((line, record, cells if line >= header_line else None) for line, record, cells in top), found
    )


def _header_place(top: list[list[str]], key: Sequence[str]) -> int:
    """Past any title. Without a key to look for, only a row with one cell above wider rows is taken for one."""
    if key and (keyed := [place for place, cells in enumerate(top) if set(key) <= set(cells)]):
        return keyed[0]
    if len(top[0]) == 1 and _is_name(top[0][0]):
        return 0  # as likely the name of a lone column whose values hold the separator
    if top[0][:-1] == [""]:
        return 0  # R and pandas leave their column of row names without a name
    for place, cells in enumerate(top[:-1]):
        if sum(map(bool, cells)) > 1:
            is_header = all(_is_name(cell) for cell in cells if cell)
            return place if is_header and all(filled_width(row) > 1 for row in top[place : place + 2]) else 0
    return 0


def _is_name(cell: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z_]\w*", cell))


def _delimiter_of(sample: str, usual: str) -> str:
    candidates = dict.fromkeys((usual, *_DELIMITERS))
    return max(candidates, key=lambda each: _fit(sample, each))


def _fit(sample: str, delimiter: str) -> tuple[int, ...]:
    """A score to compare separators by. The best gives a row of plain names, and then rows of equal width."""
    csv.field_size_limit(max(csv.field_size_limit(), _SAMPLE_BYTES))
    try:
        reader = csv.reader(io.StringIO(sample, newline=None), delimiter=delimiter, skipinitialspace=True)
        rows = [row for row in reader if any(row)]
    except csv.Error:
        return (0,)
    names = [[cell.strip() for cell in row if cell.strip()] for row in rows[:_TOP_ROWS]]
    headers = [row for row in names if row and all(map(_is_name, row))]
    widths = Counter(len(row) for row in rows[: -1 if len(sample) > _SAMPLE_BYTES // 2 else None] or rows)
    if len(widths) == 1 and len(rows[0]) > 1:  # regular from its first row on, whatever the header's names
        return 2, names[0] in headers, len(rows[0])
    if names and len(names[0]) == 1 and names[0] in headers and not any(len(row) > 1 for row in headers):
        return 1, 1, -max(map(len, rows))  # a single column
    most_alike = max((count for width, count in widths.items() if width > 1), default=0)
    return 1, max(map(len, headers), default=0), most_alike
