"""Whether the CSV outputs of a script start with a header. A merge keeps only the first, so it must be sure."""

from __future__ import annotations

import contextlib
import csv
import itertools
import re
from collections.abc import Iterator

from ...agent.staging.splits import text_of
from ...base.errors import OutlastError
from ...formats.compression import DamagedError
from ...formats.text import rows
from ...formats.text.delimiters import delimiter_of
from ...formats.text.streams import open_data
from ...formats.text.textfile import shown
from ...protocol.plan import InputSplit

_LINES_LOOKED_AT = 1000  # of each output, for its first line to come again
_NUMBER = re.compile(r"[-+]?[\d.,:/ -]*\d([eE][-+]?\d+)?%?")  # or a date


def have_headers(outputs: dict[str, InputSplit | None]) -> bool:
    """`outputs` has the split that each was made from. Raises OutlastError if they can be read in both ways."""
    with contextlib.suppress(DamagedError, rows.MalformedError, csv.Error):  # which the merge names, if it matters
        return _judge(outputs)
    return True


def _judge(outputs: dict[str, InputSplit | None]) -> bool:
    firsts = {path: line for path in outputs if (line := next(_lines(path), None)) is not None}
    if len(firsts) <= 1:
        return True
    path, first = next(iter(firsts.items()))
    names, are_equal = _cells(first), len(set(firsts.values())) == 1
    is_repeated = any(line in itertools.islice(_lines(each), 1, _LINES_LOOKED_AT) for each, line in firsts.items())
    has_a_line_a_row = _have_more_lines_than_rows(outputs, 0)
    if is_repeated and has_a_line_a_row:
        return False
    if (given := _header_of(outputs[path])) and (first == given or set(_words(names)) & set(_cells(given))):
        return True
    numbers = [name for name in names if _NUMBER.fullmatch(name)]
    if numbers and not is_repeated and _have_more_lines_than_rows(outputs, 1):
        return True
    is_unlike_a_header = not _words(names) or not are_equal
    if numbers and (is_repeated or (is_unlike_a_header and (has_a_line_a_row or len(set(numbers)) < len(numbers)))):
        return False
    if are_equal and (numbers or is_repeated or has_a_line_a_row):
        raise OutlastError(
            f"{shown(path)}:1: every shard's output starts with this line, which may be a header or a row. "
            "In `shards`, write `header: true` to keep it once, or `header: false` to keep them all."
        )
    return True


def _lines(path: str) -> Iterator[bytes]:
    with open_data(path) as file:
        rows.skip_bom(file)
        yield from (line.rstrip(b"\r\n") for _, line, _ in rows.records(file, "text"))


def _cells(line: bytes) -> list[str]:
    text = line.decode(errors="replace")
    return [cell.strip() for cell in next(csv.reader([text], delimiter=delimiter_of(text, ",")), [])]


def _words(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell and not _NUMBER.fullmatch(cell)]


def _header_of(split: InputSplit | None) -> bytes:
    """Empty unless it is of a sheet that can still be read."""
    if split and split["delimiter"] and split["parts"]:
        path, start, stop, _ = split["parts"][0]
        with contextlib.suppress(OSError), open_data(path) as file:
            return b"".join(text_of(file, start, stop, "", split)).rstrip(b"\r\n")
    return b""


def _have_more_lines_than_rows(outputs: dict[str, InputSplit | None], more: int) -> bool:
    """Whether each has just so many `more` lines than its input had rows."""
    return all(
        split and "rows" in split and sum(1 for _ in _lines(path)) == split["rows"] + more
        for path, split in outputs.items()
    )
