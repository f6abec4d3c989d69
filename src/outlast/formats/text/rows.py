"""Where the records of a text file begin and end. Tables, splitting, extracting and merging all go by this."""

from __future__ import annotations

import codecs
import contextlib
import csv
import json
import re
from collections.abc import Iterator
from io import BufferedIOBase, BytesIO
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

_DECODER = json.JSONDecoder()

TextRecord = tuple[int, bytes, Optional[list[str]]]  # its line, its bytes, and its cells unless it is blank
SheetRecord = tuple[int, bytes, list[str]]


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


def records(file: BufferedIOBase, reading: str, delimiter: str = "", width: int = 0) -> Iterator[TextRecord]:
    """From where the file stands. Only a newline ends a line, never U+2028 or a form feed.

    In plain text an empty line is a record like any other. `width` is as for `is_blank`.
    """
    if reading in (QUOTED, SPACED, UNQUOTED):
        for number, record, cells in sheet_records(file, reading, delimiter):
            yield number, record, None if is_blank(record, cells, width) else cells
        return
    for number, line in enumerate(_lines(file), 1):
        yield number, line, None if reading == "jsonl" and (line.isspace() or line == _END_OF_FILE) else []


def quoting_of_output(reading: str, delimiter: str) -> str:
    """How a `map` writes a sheet, given the `reading` of its input. A TSV whose quotes are plain text stays so."""
    return UNQUOTED if (reading, delimiter) == (UNQUOTED, "\t") else QUOTED


def is_blank(record: bytes, cells: list[str], width: int = 0) -> bool:
    """Whether a sheet's record is no row. One of just `width` empty cells is a row, whose values are all missing."""
    if record == _END_OF_FILE or not cells:
        return True
    is_quoted_nothing = len(cells) == 1 and b'"' in record  # as an empty value is written where there is one column
    return not (any(map(str.strip, cells)) or len(cells) == width or is_quoted_nothing)


def from_json(record: bytes, decoder: json.JSONDecoder = _DECODER) -> Any:
    """`json.loads`, in half the time for a line that is a value and a newline."""
    text = record.decode()
    try:
        value, end = decoder.raw_decode(text)
    except ValueError:
        return decoder.decode(text)
    return value if text[end:] == "\n" else decoder.decode(text)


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
        raise MalformedError(line, f"this is not JSON ({cause}). Fix or remove the line")


def checked_json_lines(lines: bytes) -> bytes:
    """These whole lines without the blank ones. Raises MalformedError."""
    # As one array they are read faster. A torn line breaks that, or leaves it with too few values.
    with contextlib.suppress(ValueError, RecursionError):
        text = lines.decode().removesuffix("\n")
        if (
            len(lines) <= MAX_RECORD_BYTES
            and len(json.loads("[" + text.replace("\n", ",\n") + "]")) == text.count("\n") + 1
        ):
            return lines
    filled = [(line, record) for line, record, cells in records(BytesIO(lines), "jsonl") if cells is not None]
    for line, record in filled:
        check_json(line, record)
    return b"".join(record for _, record in filled)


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


def sheet_records(file: BufferedIOBase, reading: str, delimiter: str) -> Iterator[SheetRecord]:
    """With the cells of blank ones too."""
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
            yield line, b"".join(taken), cells
            line += len(taken)
            taken.clear()
    except csv.Error as error:
        if "new-line character" in str(error):
            raise MalformedError(line, "this row holds a CR that ends no line. Remove it, or quote the value") from None
        raise MalformedError(line, f'this row cannot be read ({error}). Close its quotes, and write " as ""') from None
