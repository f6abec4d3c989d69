"""Text files as editors and spreadsheets really save them."""

from __future__ import annotations

import contextlib
import json
import os
import re

from ...base.errors import OutlastError, did_you_mean, nearest
from ..compression import DamagedError, unpacked
from ..urls import is_url

MAX_LIST_BYTES = 512 << 20
_CELL_OR_LINE_END = re.compile(r'((?<![^,;|\t\r\n ])(?:"[^"]*")+)|\r\r\n|\r\n?')


class MissingFileError(OutlastError):
    """It may yet appear, on a network filesystem."""


def shown(path: str) -> str:
    if is_url(path):
        return path
    relative = os.path.relpath(path)
    return path if relative.startswith("..") or os.getcwd() == "/" else relative


def missing(path: str, where: str = "") -> MissingFileError:
    folder, name = os.path.split(path)
    siblings = os.listdir(folder or ".") if os.path.isdir(folder or ".") else []
    hint = did_you_mean(name, siblings) if nearest(name, siblings) else "Check the path."
    return MissingFileError(f"{where}there is no file {shown(path)}. {hint}")


def read_text(path: str, limit: int = MAX_LIST_BYTES, where: str = "", has_quotes: bool = False) -> str:
    """The text of a file that may be compressed. `where` begins the message if the file cannot be read."""
    data = bytearray()
    try:
        is_too_large = os.stat(path).st_size > limit
        with contextlib.closing(unpacked(path)) as chunks:
            while not is_too_large and (chunk := next(chunks, None)):
                data += chunk
                is_too_large = len(data) > limit
    except DamagedError as error:
        raise OutlastError(f"{where}{shown(path)} is {error}. Check that it is whole.") from None
    except FileNotFoundError:
        raise missing(path, where) from None
    except OSError as error:
        raise OutlastError(f"{where}{shown(path)} cannot be read: {error.strerror}.") from None
    if is_too_large:
        raise OutlastError(f"{where}{shown(path)} is larger than {limit >> 20} MB, which is the limit. Split it up.")
    return decode_text(bytes(data), shown(path), has_quotes)


def decode_text(data: bytes, name: str, has_quotes: bool = False) -> str:
    """With every line ending made a newline, except within the quoted cells of a file that `has_quotes`."""
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise OutlastError(f'{name}:1: this is a workbook or an archive, not text. Save it as "CSV UTF-8".')
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise OutlastError(
            f"{name}:{line}: this is not {error.encoding.upper()} text. Save the file as UTF-8."
        ) from None
    text = text.lstrip("\ufeff").removesuffix("\x1a")
    if has_quotes and '"' in text and "\r" in text:
        text = _CELL_OR_LINE_END.sub(lambda found: found[1] or "\n", text)
    else:
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise OutlastError(f"{name}:{line}: this holds a NUL byte, so it is not text. Save the file as UTF-8.")
    return text
