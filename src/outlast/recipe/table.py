"""Sample sheets: CSV, TSV and JSON Lines, as spreadsheets really save them. Every value stays text."""

from __future__ import annotations

import csv
import io
import json
import re
from collections import Counter

from ..base.errors import OutlastError, did_you_mean
from ..base.text import plural
from ..formats.textfile import read_text, shown
from .fields import MAX_TEXT
from .grammar import check_parameter

_DELIMITERS = (",", "\t", ";", "|")
_MOST_PROBLEMS = 20

Numbered = list[tuple[int, list[str]]]


def read_table(path: str, key: list[str], where: str = "") -> list[dict[str, str]]:
    text, name = read_text(path, where=where), shown(path)
    is_json = path.lower().endswith((".jsonl", ".ndjson")) or text.lstrip().startswith("{")
    (header_line, header), *rows = _json_rows(text, name) if is_json else _sheet_rows(text, name, key)
    problems = [f"{name}:{header_line}: {complaint}" for complaint in _header_complaints(header, key)]
    if problems:
        raise OutlastError(*problems)
    table, first_seen = [], dict[tuple[str, ...], int]()
    for line, cells in rows:
        row = dict(zip(header, cells, strict=False))
        identity = tuple(row.get(column, "") for column in key or header)
        if len(cells) != len(header):
            remedy = (
                "Put quotes around a value that holds the separator." if len(cells) > len(header) else "Fill it in."
            )
            remedy += f" If line {header_line} is a title, remove it or set `key`." * (len(header) == 1)
            problems.append(
                f"{name}:{line}: this row has {plural(len(cells), 'cell')}, but the header has {len(header)}. {remedy}"
            )
        elif cells == header:
            problems.append(f"{name}:{line}: the header is repeated here. Remove this row.")
        elif key and not all(identity):
            problems.append(
                f'{name}:{line}: the key "{key[identity.index("")]}" is empty. Fill it in, or remove the row.'
            )
        elif first_seen.setdefault(identity, line) != line:
            same = ", ".join(f"{column}={value}" for column, value in zip(key or header, identity, strict=True))
            problems.append(
                f"{name}:{line}: {same} is also on line {first_seen[identity]}. Remove one, or add a column to `key`."
            )
        elif any(len(cell) > MAX_TEXT // 4 or "\0" in cell for cell in cells):
            problems.append(
                f"{name}:{line}: a value holds a NUL or over {MAX_TEXT // 4:,} characters. Move it to a file."
            )
        if len(problems) >= _MOST_PROBLEMS:
            break
        table.append(row)
    if problems or not table:
        raise OutlastError(*problems or [f"{name}:{header_line}: there are no rows under the header, so no tasks."])
    return table


def _header_complaints(header: list[str], key: list[str]) -> list[str]:
    complaints = [
        f'the column "{name}" is there twice. Rename one.' for name, n in Counter(header).items() if n > 1 and name
    ]
    for place, name in enumerate(header, 1):
        if complaint := check_parameter(name) if name else f"column {place} has no name. Name it, or remove it.":
            complaints.append(
                complaint + (" If this row is a title, remove it or set `key`." if len(header) == 1 else "")
            )
    return complaints + [
        f'there is no column "{name}" for `key`. {did_you_mean(name, header)}' for name in key if name not in header
    ]


def _sheet_rows(text: str, name: str, key: list[str]) -> Numbered:
    """From the header on."""
    if declared := re.match(r'"?sep=(.)"?\n', text):
        text = "\n" + text[declared.end() :]
    delimiter = declared[1] if declared else max(_DELIMITERS, key=lambda each: _fit(text[:100_000], each))
    rows = _parse(text, delimiter, name)
    if not rows:
        raise OutlastError(f"{name}:1: this table is empty. It needs a header and a row for each task.")
    del rows[: _header_place(rows, key)]
    width = max(_filled_width(cells) for _, cells in rows if len(cells) == len(rows[0][1]))
    return [(line, cells[: max(width, _filled_width(cells))]) for line, cells in rows]


def _filled_width(cells: list[str]) -> int:
    return max(place for place, cell in enumerate(cells, 1) if cell)


def _header_place(rows: Numbered, key: list[str]) -> int:
    """Past any title. Without a key to look for, only a row with one cell above wider rows is taken for one."""
    top = [cells for _, cells in rows[:30]]
    if key and (keyed := [place for place, cells in enumerate(top) if set(key) <= set(cells)]):
        return keyed[0]
    if len(top[0]) == 1 and not check_parameter(top[0][0]):
        return 0  # as likely the name of a lone column whose values hold the separator
    for place, cells in enumerate(top[:-1]):
        if sum(map(bool, cells)) > 1:
            is_header = all(not check_parameter(cell) for cell in cells if cell)
            return place if is_header and all(_filled_width(row) > 1 for row in top[place : place + 2]) else 0
    return 0


def _fit(sample: str, delimiter: str) -> tuple[int, int]:
    """The best separator gives a row of plain names, and then rows of equal width."""
    try:
        rows = [row for row in csv.reader(io.StringIO(sample), delimiter=delimiter, skipinitialspace=True) if any(row)]
    except csv.Error:
        return 0, 0
    names = [[cell.strip() for cell in row if cell.strip()] for row in rows[:30]]
    headers = [row for row in names if row and all(re.fullmatch(r"[A-Za-z_]\w*", cell) for cell in row)]
    if names and len(names[0]) == 1 and names[0] in headers and not any(len(row) > 1 for row in headers):
        return 1, -max(map(len, rows))  # a single column
    widths = Counter(len(row) for row in rows if len(row) > 1)
    return max(map(len, headers), default=0), max(widths.values(), default=0)


def _parse(text: str, delimiter: str, name: str) -> Numbered:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, line = [], 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                rows.append((line, [cell.strip() for cell in cells]))
            line = reader.line_num + 1
    except csv.Error as error:
        raise OutlastError(
            f'{name}:{line}: this row cannot be read ({error}). Close its quotes, and write " as "".'
        ) from None
    return rows


def _json_rows(text: str, name: str) -> Numbered:
    rows: Numbered = []
    for line, source in enumerate(text.split("\n"), 1):
        if not source.strip():
            continue
        try:
            typed = json.loads(source, parse_int=str, parse_float=str, parse_constant=str)
            if not isinstance(typed, dict):
                raise ValueError("it is not an object")
            nested = json.loads(source) if any(isinstance(value, list | dict) for value in typed.values()) else typed
        except (ValueError, RecursionError) as error:
            raise OutlastError(
                f"{name}:{line}: this line cannot be read ({error}). Put one JSON object on each."
            ) from None
        row = {key.strip(): _as_text(value, nested[key]) for key, value in typed.items()}
        rows = rows or [(line, list(row))]
        if odd := row.keys() ^ set(rows[0][1]):
            raise OutlastError(
                f'{name}:{line}: only one of this line and line {rows[0][0]} has "{min(odd)}". Give all the same keys.'
            )
        rows.append((line, [row[key] for key in rows[0][1]]))
    if not rows:
        raise OutlastError(f"{name}:1: this table is empty. It needs a line for each task.")
    return rows


def _as_text(typed: object, parsed: object) -> str:
    return typed if isinstance(typed, str) else "" if typed is None else json.dumps(parsed, ensure_ascii=False)
