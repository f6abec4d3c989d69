"""What can be read in two ways in a table: rows of units or totals, and decimal commas.

Each is refused by line, until a key of the stage's `table` says how to read it.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from ...base.errors import OutlastError

Numbered = list[tuple[int, list[str]]]  # each row's line, and its cells

_TOTAL = re.compile(r"((grand|sub)[ -]?)?totals?( ?\(.*\))?:?|sum:?|summe:?|gesamt:?", re.IGNORECASE)
_SURE_TOTAL = re.compile(r"(grand|sub)[ -]?totals?:?", re.IGNORECASE)  # wherever it stands
_SUMMARY = re.compile(r"(mean|average|avg|median|min(imum)?|max(imum)?|sd|std|stdev|count|n)\.?:?", re.IGNORECASE)
_ONE_UNIT = r"(?:[kmµμunpcd]?(?:g|l|L|m|s|M|mol|Hz|W|V)|[kKMGT]i?B|[kMG]?bp|sec|min|h|hrs?|days?|years?|°[CF]|%|€|\$)"
_UNIT = re.compile(rf"\([^\d,]+\)|\[[^\d,]+\]|{_ONE_UNIT}(?:/{_ONE_UNIT})*")
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")
_GROUPING = re.compile(r"(?<=\d)[. \xa0\u202f](?=\d{3})")
# With what a measurement may have around it, as in <0,1 or 12,5 %.
_DECIMAL_COMMA = re.compile(
    rf"([<>≤≥~]=? ?)?[-+]?(\d*|\d{{1,3}}({_GROUPING.pattern}\d{{3}})+),\d+([eE][-+]?\d+)?(\s?({_UNIT.pattern}))?"
)
_LIST_OF_NUMBERS = re.compile(r"-?[\d.]+(,-?[\d.]+){2,}")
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
    """`answer` is the stage's `decimal`. A column that holds a list, such as 0,1,2, is one of lists."""
    if answer == ".":
        return rows
    for place, column in enumerate(header):
        filled = [(line, cells) for line, cells in rows if place < len(cells) and cells[place]]
        commas = [(line, cells) for line, cells in filled if "," in cells[place]]
        if any(_LIST_OF_NUMBERS.fullmatch(cells[place]) for _, cells in commas):
            continue
        commas = [(line, cells) for line, cells in commas if _DECIMAL_COMMA.fullmatch(cells[place])]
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
    return _GROUPING.sub("", number).replace(",", ".")


def _odd_rows(rows: Numbered) -> Iterator[tuple[int, str]]:
    """The line of each, and what it looks like."""
    last = len(rows) - 1  # but for rows such as "Mean", which may follow a total
    while last > 0 and _SUMMARY.fullmatch(_label(rows[last][1])):
        last -= 1
    data: list[list[str]] = []
    start = 0  # in `data`, of the rows that the next total would add up
    for place, (line, cells) in enumerate(rows):
        if not (data and _is_a_total(cells, data, start, is_last=place == last)):
            data.append(cells)
            continue
        yield line, "a total"
        start = len(data)
        if place == last:
            yield from ((later, "a summary") for later, _ in rows[last + 1 :])
            break
    if len(data) > 1 and _holds_units(data[0], data[1:]):
        yield rows[0][0], "units"


def _label(cells: list[str]) -> str:
    return next(filter(None, cells), "")


def _is_a_total(cells: list[str], above: list[list[str]], start: int, is_last: bool) -> bool:
    """In the middle of a table, "total" may be a value like any other. There, and without a label, it must add up."""
    label = _label(cells)
    if _SURE_TOTAL.fullmatch(label) or (is_last and _TOTAL.fullmatch(label)):
        return True
    is_bare = is_last and not cells[0] and len(above) >= _FEWEST_TO_ADD_UP and all(each[0] for each in above)
    if not (is_bare or _TOTAL.fullmatch(label)):
        return False
    columns = ((cell, _numbers_at(place, above[start:])) for place, cell in enumerate(cells) if _NUMBER.fullmatch(cell))
    return any(any(numbers) and math.isclose(sum(numbers), _as_number(cell)) for cell, numbers in columns)


def _holds_units(first: list[str], others: list[list[str]]) -> bool:
    """Whether it has a unit above a column of numbers; or any word, if its own name is missing or is "units"."""
    if any(map(_NUMBER.fullmatch, first)):
        return False
    words = [cell for place, cell in enumerate(first) if cell and _numbers_at(place, others)]
    is_nameless = first[0].lower() in ("unit", "units") or (not first[0] and all(cells[0] for cells in others))
    return bool(words) and (is_nameless or any(map(_UNIT.fullmatch, words)))


def _numbers_at(place: int, rows: list[list[str]]) -> list[float]:
    """Empty unless that column holds only numbers."""
    cells = [row[place] for row in rows if place < len(row) and row[place]]
    return list(map(_as_number, cells)) if all(map(_NUMBER.fullmatch, cells)) else []


def _as_number(cell: str) -> float:
    return float(cell.replace(",", "."))
