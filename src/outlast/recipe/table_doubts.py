"""What can be read in two ways in a table: rows of units or totals, and decimal commas.

Each is refused by line, until a key of the stage's `table` says how to read it.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from ..base.errors import OutlastError

Numbered = list[tuple[int, list[str]]]  # each row's line, and its cells

_TOTAL = re.compile(r"((grand|sub)[ -]?)?totals?( ?\(.*\))?:?|sum:?|summe:?|gesamt:?", re.IGNORECASE)
_SURE_TOTAL = re.compile(r"(grand|sub)[ -]?totals?:?", re.IGNORECASE)  # wherever it stands
_ONE_UNIT = r"(?:[kmµμunpcd]?(?:g|l|L|m|s|M|mol|Hz|W|V)|[kKMGT]i?B|[kMG]?bp|sec|min|h|hrs?|days?|years?|°[CF]|%|€|\$)"
_UNIT = re.compile(rf"\([^\d,]+\)|\[[^\d,]+\]|{_ONE_UNIT}(?:/{_ONE_UNIT})*")
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")
_DECIMAL_COMMA = re.compile(r"[-+]?(\d+|\d{1,3}([. \xa0\u202f]\d{3})+),\d+([eE][-+]?\d+)?")
_THOUSANDS_OR_DECIMAL = re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+")
_FEWEST_TO_ADD_UP = 2


def without_odd_rows(rows: Numbered, name: str, answer: str | None) -> Numbered:
    """`answer` is the stage's `odd_rows`."""
    odd = {} if answer == "keep" else dict(_odd_rows(rows))
    if odd and answer is None:
        raise OutlastError(
            *(
                f"{name}:{line}: this row looks like {what}, not a task. Remove it; or write "
                f"`table: {{file: {name}, odd_rows: drop}}`, or `keep` to run it."
                for line, what in sorted(odd.items())
            )
        )
    return [(line, cells) for line, cells in rows if line not in odd]


def with_decimal_points(rows: Numbered, header: list[str], name: str, answer: str | None) -> Numbered:
    """`answer` is the stage's `decimal`. A column in which a comma is also something else, as in 0,1,2, is text."""
    if answer == ".":
        return rows
    for place, column in enumerate(header):
        filled = [(line, cells) for line, cells in rows if place < len(cells) and cells[place]]
        commas = [(line, cells) for line, cells in filled if "," in cells[place]]
        if not all(_DECIMAL_COMMA.fullmatch(cells[place]) for _, cells in commas):
            continue
        if commas and answer is None:
            line, cells = commas[0]
            raise OutlastError(
                f"{name}:{line}: {column}={cells[place]} may have a decimal comma. Write "
                f'`table: {{file: {name}, decimal: ","}}` to pass on {_with_a_point(cells[place])}, '
                'or `decimal: "."` to pass it on as typed.'
            )
        for line, cells in filled if answer else ():
            if _THOUSANDS_OR_DECIMAL.fullmatch(cells[place]):
                raise OutlastError(
                    f'{name}:{line}: with `decimal: ","`, the point in {column}={cells[place]} may separate '
                    f"thousands. Write {cells[place].replace('.', '')}, or use a comma for decimals."
                )
        for _, cells in commas:
            cells[place] = _with_a_point(cells[place])
    return rows


def _with_a_point(number: str) -> str:
    return re.sub(r"[.\s]", "", number).replace(",", ".")


def _odd_rows(rows: Numbered) -> Iterator[tuple[int, str]]:
    """The line of each, and what it looks like."""
    if len(rows) <= 1:
        return
    for line, cells in rows:
        if _SURE_TOTAL.fullmatch(_label(cells)):
            yield line, "a total"
    others, (last_line, last) = [cells for _, cells in rows[:-1]], rows[-1]
    if _is_a_total(last, others):
        yield last_line, "a total"
        rows = rows[:-1]
    if len(rows) > 1 and _holds_units(rows[0][1], [cells for _, cells in rows[1:]]):
        yield rows[0][0], "units"


def _label(cells: list[str]) -> str:
    return next(filter(None, cells), "")


def _is_a_total(last: list[str], others: list[list[str]]) -> bool:
    if _TOTAL.fullmatch(_label(last)):
        return True
    if last[0] or len(others) < _FEWEST_TO_ADD_UP or not all(cells[0] for cells in others):
        return False
    columns = ((cell, _numbers_at(place, others)) for place, cell in enumerate(last) if _NUMBER.fullmatch(cell))
    return any(any(numbers) and math.isclose(sum(numbers), _as_number(cell)) for cell, numbers in columns)


def _holds_units(first: list[str], others: list[list[str]]) -> bool:
    if first[0].lower() in ("unit", "units") and len(first) > 1 and not any(map(_NUMBER.fullmatch, first)):
        return True
    if not first[0] and all(cells[0] for cells in others):
        return True
    return any(_UNIT.fullmatch(cell) and _numbers_at(place, others) for place, cell in enumerate(first))


def _numbers_at(place: int, rows: list[list[str]]) -> list[float]:
    """Empty unless that column holds only numbers."""
    cells = [row[place] for row in rows if place < len(row) and row[place]]
    return list(map(_as_number, cells)) if all(map(_NUMBER.fullmatch, cells)) else []


def _as_number(cell: str) -> float:
    return float(cell.replace(",", "."))
