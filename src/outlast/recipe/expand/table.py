"""Sample sheets: CSV, TSV and JSON Lines, as spreadsheets really save them. Every value stays text."""

from __future__ import annotations

import io
import itertools
import json
import re
from collections import Counter

from ...base.errors import OutlastError, did_you_mean
from ...formats.kinds import kind_named, suffix_of
from ...formats.text import sheets
from ...formats.text.rows import NOT_JSON_LINES, MalformedError, is_json_document
from ...formats.text.textfile import read_text, shown
from ...protocol.plan import MAX_TASKS, TableKeys
from ..syntax.fields import MAX_TEXT
from ..syntax.grammar import check_parameter
from .table_checks import Numbered, with_decimal_points, without_odd_rows

_MOST_PROBLEMS = 20
_SAMPLE = 1 << 16
_LONGEST_CELL = MAX_TEXT // 4  # characters, of up to four bytes each
_MOST_ROWS_ABOVE = 100  # the first of data: titles, and the header
_BLANK_ROW = re.compile(r"\n[ \t,;|]*(?=\n)")
_ROW = re.compile(r'(?:[^"\n]+|"[^"]*")+')


def read_table(
    path: str, key: list[str], where: str = "", most_rows: int = MAX_TASKS, keys: TableKeys | None = None
) -> list[dict[str, str]]:
    """The rows, by column name. A table with clearly more than `most_rows` is refused without being parsed."""
    text, name = read_text(path, where=where, has_quotes=True), shown(path)
    _check_length(text, where + name, most_rows)
    is_json = suffix_of(path) in (".jsonl", ".ndjson") or bool(re.match(r"\s*(\[\s*)?\{", text))
    (header_line, header), *rows = _json_rows(text, name) if is_json else _sheet_rows(text, name, key)
    problems = [f"{name}:{header_line}: {complaint}" for complaint in _header_complaints(header, key)]
    if problems:
        raise OutlastError(*problems)
    keys = keys or {}
    rows = without_odd_rows(rows, name, keys.get("odd_rows"))
    # JSON has numbers of its own, so there a text with a comma is no number unless the user says so.
    rows = with_decimal_points(rows, header, name, keys.get("decimal", "." if is_json else None))
    table, first_seen = [], dict[tuple[str, ...], int]()
    for line, cells in rows:
        row = dict(zip(header, cells, strict=False))
        identity = tuple(row.get(column, "") for column in key or header)
        if complaint := sheets.width_complaint(cells, header):
            title = f" If line {header_line} is a title, remove it or set `key`." * (len(header) == 1)
            problems.append(f"{name}:{line}: {complaint}.{title}")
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
        elif any(len(cell) > _LONGEST_CELL or "\0" in cell for cell in cells):
            problems.append(
                f"{name}:{line}: a value holds a NUL or over {_LONGEST_CELL:,} characters. Move it to a file."
            )
        if len(problems) >= _MOST_PROBLEMS:
            break
        table.append(row)
    if problems or not table:
        raise OutlastError(*problems or [f"{name}:{header_line}: there are no rows under the header, so no tasks."])
    return table


def _check_length(text: str, name: str, most_rows: int) -> None:
    """Blank rows do not count, and nor do the line breaks in a quoted cell."""
    most = most_rows + _MOST_ROWS_ABOVE
    if text.count("\n") - len(_BLANK_ROW.findall(text)) < most:
        return
    filled = (row for row in _ROW.finditer(text) if row[0].strip(' \t,;|"'))
    if '"' not in text or any(itertools.islice(filled, most, None)):
        raise OutlastError(
            f"{name} has over {most_rows:,} rows, so this makes more than the limit of {MAX_TASKS:,} tasks. "
            "Give each task more of the work, or split the run."
        )


def _header_complaints(header: list[str], key: list[str]) -> list[str]:
    complaints = [
        f'the column "{name}" is there twice. Rename one.' for name, n in Counter(header).items() if n > 1 and name
    ]
    title = " If this row is a title, remove it or set `key`." if len(header) == 1 else ""
    for place, name in enumerate(header, 1):
        if not name:
            complaints.append(f"column {place} has no name. Name it, or remove it.{title}")
        elif complaint := check_parameter(name):
            complaints.append(complaint + title)
    return complaints + [
        f'there is no column "{name}" for `key`. {did_you_mean(name, header)}' for name in key if name not in header
    ]


def _sheet_rows(text: str, name: str, key: list[str]) -> Numbered:
    """From the header on."""
    file = io.BytesIO(text.encode())

    def take(sheet: sheets.Sheet, strict: bool = True) -> Numbered:
        file.seek(0)
        found = sheets.sheet_rows(file, sheet, strict)
        return [
            (line, [cell.strip() for cell in cells]) for line, _, cells in found if cells and any(map(str.strip, cells))
        ]

    try:
        try:
            rows = sheets.read_table(file, take, "\t" if kind_named(name) == "tsv" else ",", key)
        except sheets.RaggedError as first:  # the caller names them all
            rows = take(first.sheet, strict=False)
    except MalformedError as error:
        raise OutlastError(f"{name}:{error.line}: {error}.") from None
    if not rows:
        raise OutlastError(f"{name}:1: this table is empty. It needs a header and a row for each task.")
    width = max(sheets.filled_width(cells) for _, cells in rows if len(cells) == len(rows[0][1]))
    return [(line, cells[: max(width, sheets.filled_width(cells))]) for line, cells in rows]


def _json_rows(text: str, name: str) -> Numbered:
    if is_json_document(text[:_SAMPLE].encode()):
        raise OutlastError(f"{name}:1: {NOT_JSON_LINES}.")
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
    """`typed` has numbers as they were spelt, and `parsed` as numbers, which is how a list or an object shows them."""
    if isinstance(typed, str):
        return typed
    return "" if typed is None else json.dumps(parsed, ensure_ascii=False)
