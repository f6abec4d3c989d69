"""Which character separates the cells of a CSV or TSV file."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter

SAMPLE_BYTES = 100_000
TOP_ROWS = 30  # among which the header is
_DELIMITERS = (",", "\t", ";", "|")


def is_name(cell: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z_]\w*", cell))


def is_padded(cells: list[str]) -> bool:
    """Whether a space follows each separator, as in `a, b`."""
    later = [cell for cell in cells[1:] if cell]
    return bool(later) and all(cell.startswith(" ") for cell in later)


def delimiter_of(sample: str, usual: str) -> str:
    """`usual` wins a tie."""
    best = max(dict.fromkeys((usual, *_DELIMITERS)), key=lambda each: _fit(sample, each))
    return usual if best != usual and _is_one_column(sample, usual, best) else best


def may_be_one_column(sample: str, usual: str, chosen: str) -> bool:
    """Whether what `chosen` makes a title above a table could as well be one column of phrases such as `x; y`."""
    wide = _wide_rows(sample, usual, chosen)
    return is_padded(wide[0]) if wide else False


def _is_one_column(sample: str, usual: str, other: str) -> bool:
    """Whether the `other` separator is only a character in some values."""
    if (wide := _wide_rows(sample, usual, other)) is None:
        return False
    rows = _rows(sample, other)
    is_a_table = len(wide) > 1 and 2 * len(wide) > len(rows) - rows.index(wide[0])
    return not is_a_table or (is_name(rows[0][0]) and is_padded(wide[0]))


def _wide_rows(sample: str, usual: str, other: str) -> list[list[str]] | None:
    """Those that `other` would split. None unless the first row has one cell, and all have under `usual`."""
    as_usual, rows = _rows(sample, usual), _rows(sample, other)
    if not (as_usual and rows) or len(rows[0]) > 1 or any(len(row) > 1 for row in as_usual):
        return None
    return [row for row in rows if len(row) > 1]


def _rows(sample: str, delimiter: str, skips_spaces: bool = False) -> list[list[str]]:
    """Empty if it cannot be read so."""
    csv.field_size_limit(max(csv.field_size_limit(), SAMPLE_BYTES))
    try:
        reader = csv.reader(io.StringIO(sample, newline=None), delimiter=delimiter, skipinitialspace=skips_spaces)
        return [row for row in reader if any(row)]
    except csv.Error:
        return []


def _fit(sample: str, delimiter: str) -> tuple[int, ...]:
    """A score to compare separators by. The best gives a row of plain names, and then rows of equal width."""
    if not (rows := _rows(sample, delimiter, skips_spaces=True)):
        return (0,)
    names = [[cell.strip() for cell in row if cell.strip()] for row in rows[:TOP_ROWS]]
    headers = [row for row in names if row and all(map(is_name, row))]
    widths = Counter(len(row) for row in rows[: -1 if len(sample) > SAMPLE_BYTES // 2 else None] or rows)
    if len(widths) == 1 and len(rows[0]) > 1:  # regular from its first row on, whatever the header's names
        return 2, names[0] in headers, len(rows[0])
    if names and len(names[0]) == 1 and names[0] in headers and not any(len(row) > 1 for row in headers):
        return 1, 1, -max(map(len, rows))  # a single column
    most_alike = max((count for width, count in widths.items() if width > 1), default=0)
    return 1, max(map(len, headers), default=0), most_alike
