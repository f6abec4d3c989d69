"""Checks a shard's output, and prints what is wrong with it. Run as `verify OUTPUT [ROWS_IN | UPSTREAM_OUTPUT]`."""

from __future__ import annotations

import sys

from ...base.text import plural
from ...formats.compression import DamagedError
from ...formats.counting import check_ending, count_rows
from ...formats.extras import MissingExtraError
from ...formats.text.rows import MalformedError

VERDICT = "verdict: "  # libraries may print warnings before it


def complaint(output: str, rows_in: str | None) -> str:
    try:
        check_ending(output)
        return "" if rows_in is None else _about_rows(output, rows_in)
    except DamagedError as error:
        return f"its output is {error}"
    except MalformedError as error:
        return f"on line {error.line} of its output, {error}"
    except MissingExtraError as error:  # the merge reads it in any case
        return "" if rows_in is None else f"`keeps_rows` cannot count its rows: {error}"


def _about_rows(output: str, rows_in: str) -> str:
    given, written = int(rows_in) if rows_in.isdigit() else count_rows(rows_in), count_rows(output)
    if given is None or written is None:
        return f"`keeps_rows` is set, and its {'input' if given is None else 'output'} is not in a format that has rows"
    return "" if given == written else f"it wrote {plural(written, 'row')} for {given:,}, and `keeps_rows` is set"


def main() -> None:
    output, *rows_in = sys.argv[1:]
    try:
        print(VERDICT + complaint(output, next(iter(rows_in), None)))
    except OSError as error:
        sys.exit(str(error))
