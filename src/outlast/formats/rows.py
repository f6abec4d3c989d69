"""Where the records of a text file begin and end. Tables, splitting, extracting and merging all go by this."""

from __future__ import annotations

import codecs
import csv
import json
import re
from collections.abc import Iterator
from io import BufferedIOBase
from typing import Any, Optional

MAX_RECORD_BYTES = 32 << 20
# The ways to read a sheet: with quotes, with quotes that may follow spaces, and with a quote as just a character.
QUOTED, SPACED, UNQUOTED = "csv", "spaced", "tsv"
_END_OF_FILE = b"\x1a"  # as DOS marked it
# Not those that colour logs, or that Hive and ASCII separate fields with.
_CONTROLS = re.compile(rb"[\x00\x04-\x06\x0e-\x19]")
_MOST_CONTROLS = 0.02
_OTHER_FORMATS = rb"PK\x03\x04|\xd0\xcf\x11\xe0|%PDF-|\x93NUMPY|\x89(PNG|HDF)|ARROW1\0|PAR1\x15|(?s:.{257})ustar[ \0]"
NOT_JSON_LINES = "this is one JSON document, not JSON Lines. Put an object on each line, as `jq -c '.[]'` does"

_decode_start = json.JSONDecoder().raw_decode

TextRecord = tuple[int, bytes, Optional[list[str]]]  # its line, its bytes, and its cells unless it is blank


class MalformedError(Exception):
    """A record that its format does not allow, and the line where it starts."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line


def is_text(head: bytes) -> bool:
    if re.match(_OTHER_FORMATS, head):
        return False
    return all(len(_CONTROLS.findall(part)) <= len(part) * _MOST_CONTROLS for part in (head[:4096], head))


def skip_bom(file: BufferedIOBase) -> int:
    return file.seek(3 if file.read(3) == codecs.BOM_UTF8 else 0)


def records(file: BufferedIOBase, reading: str, delimiter: str = "") -> Iterator[TextRecord]:
    """From where the file stands. Only a newline ends a line, never U+2028 or a form feed.

    In plain text an empty line is a record like any other.
    """
    if reading in (QUOTED, SPACED, UNQUOTED):
        yield from _sheet_records(file, reading, delimiter)
        return
    for number, line in enumerate(_lines(file), 1):
        yield number, line, None if reading == "jsonl" and (line.isspace() or line == _END_OF_FILE) else []


def from_json(record: bytes) -> Any:
    """`json.loads`, in half the time for a line that is a value and a newline."""
    text = record.decode()
    try:
        value, end = _decode_start(text)
    except ValueError:
        return json.loads(text)
    return value if text[end:] == "\n" else json.loads(text)


def json_complaint(record: bytes) -> str | None:
    try:
        from_json(record)
    except json.JSONDecodeError as error:
        return f"{error.msg} at column {error.pos + 1}"
    except (ValueError, RecursionError) as error:
        return str(error)
    return None


def check_json(line: int, record: bytes) -> None:
    if cause := json_complaint(record):
        raise MalformedError(line, f"this is not JSON ({cause}). Mend or remove the line")


def is_json_document(head: bytes) -> bool:
    """Whether it begins one JSON value that is spread over lines, or one array of objects, and so not JSON Lines."""
    first, _, rest = head.removeprefix(codecs.BOM_UTF8).strip().partition(b"\n")
    if first.strip() in (b"{", b"["):
        return True
    return bool(re.match(rb"\[\s*\{", first)) and (not rest or json_complaint(first) is not None)


def _lines(file: BufferedIOBase) -> Iterator[bytes]:
    number = 0
    while line := file.readline(MAX_RECORD_BYTES + 1):
        number += 1
        if len(line) > MAX_RECORD_BYTES:
            raise MalformedError(number, f"this line passes the limit of {MAX_RECORD_BYTES >> 20} MB")
        yield line


def _sheet_records(file: BufferedIOBase, reading: str, delimiter: str) -> Iterator[TextRecord]:
    taken: list[bytes] = []

    def feed() -> Iterator[str]:
        for line in _lines(file):
            taken.append(line)
            yield line.decode(errors="surrogateescape")  # any bytes will do: separators and quotes are ASCII

    csv.field_size_limit(MAX_RECORD_BYTES)
    quoting = csv.QUOTE_NONE if reading == UNQUOTED else csv.QUOTE_MINIMAL
    reader = csv.reader(feed(), delimiter=delimiter, strict=True, quoting=quoting, skipinitialspace=reading == SPACED)  # type: ignore[arg-type]
    line = 1
    try:
        for cells in reader:
            record = b"".join(taken)
            has_values = any(map(str.strip, cells)) and record != _END_OF_FILE
            # A lone "" is how an empty value is written where there is one column.
            yield line, record, cells if has_values or (len(cells) == 1 and b'"' in record) else None
            line += len(taken)
            taken.clear()
    except csv.Error as error:
        if "new-line character" in str(error):
            raise MalformedError(line, "this row holds a CR that ends no line. Remove it, or quote the value") from None
        raise MalformedError(line, f'this row cannot be read ({error}). Close its quotes, and write " as ""') from None
