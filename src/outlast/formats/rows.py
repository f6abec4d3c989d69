"""Where the records of a dataset begin and end. Splitting, extracting and merging all go by this."""

from __future__ import annotations

import codecs
import csv
import json
from collections.abc import Iterator
from io import BufferedIOBase

MAX_RECORD_BYTES = 32 << 20


class MalformedError(Exception):
    """A record that its format does not allow, and the line where it starts."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line


def open_data(path: str) -> BufferedIOBase:
    if path.lower().endswith(".gz"):
        import gzip

        return gzip.open(path, "rb")
    return open(path, "rb")


def skip_bom(file: BufferedIOBase) -> int:
    start = file.read(4)
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0\0" in (start[0::2], start[1::2]):
        raise MalformedError(1, "this is UTF-16 or binary, which cannot be split. Save it as UTF-8")
    return file.seek(3 if start.startswith(codecs.BOM_UTF8) else 0)


def records(file: BufferedIOBase, kind: str, delimiter: str = "") -> Iterator[tuple[int, bytes, list[str] | None]]:
    """From where the file stands: each record's line, bytes and cells. A blank row's cells are None.

    Only a newline ends a line, never U+2028 or a form feed. In plain text an empty line is a record like any other.
    """
    if kind in ("csv", "tsv"):
        yield from _table_records(file, delimiter, quoted=kind == "csv")
        return
    for number, line in enumerate(_lines(file), 1):
        yield number, line, None if kind == "jsonl" and line.isspace() else []


def check_json(line: int, record: bytes) -> None:
    try:
        json.loads(record.decode())
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg} at column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        raise MalformedError(line, f"this is not JSON ({cause}). Mend or remove the line") from None


def _lines(file: BufferedIOBase) -> Iterator[bytes]:
    number = 0
    while line := file.readline(MAX_RECORD_BYTES + 1):
        number += 1
        if len(line) > MAX_RECORD_BYTES:
            raise MalformedError(number, f"this line passes the limit of {MAX_RECORD_BYTES >> 20} MB")
        if number == 1 and line.count(b"\r") > 1 and not line.endswith(b"\n"):
            raise MalformedError(1, "its lines end with CR alone. Save it with LF or CRLF")
        yield line


def _table_records(file: BufferedIOBase, delimiter: str, quoted: bool) -> Iterator[tuple[int, bytes, list[str] | None]]:
    taken: list[bytes] = []

    def feed() -> Iterator[str]:
        for line in _lines(file):
            taken.append(line)
            yield line.decode("latin-1")  # any bytes will do: separators and quotes are ASCII

    csv.field_size_limit(MAX_RECORD_BYTES)
    reader = csv.reader(
        feed(), delimiter=delimiter, strict=True, quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    )
    line, blank = 1, b" \r\n" + delimiter.encode()
    try:
        for cells in reader:
            record = b"".join(taken)
            yield line, record, cells if record.strip(blank) else None
            line += len(taken)
            taken.clear()
    except csv.Error as error:
        raise MalformedError(line, f'this row cannot be read ({error}). Close its quotes, and write " as ""') from None
