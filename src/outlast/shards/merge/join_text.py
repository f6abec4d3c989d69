"""Joins outputs end to end: text under one header and with whole lines, and all else byte for byte."""

from __future__ import annotations

import codecs
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from ...agent.staging.splits import copy_range, end_line
from ...base.errors import OutlastError
from ...base.io.records import write_all
from ...formats import kinds
from ...formats.compression import CHUNK, DamagedError, codec_in, codec_named, packing, unpacked
from ...formats.text import rows
from ...formats.text.textfile import shown
from .targets import CANNOT_JOIN

_LONGEST_HEADER = 65536
_WITH_ONE_HEADER = re.compile(rb"PK\x03\x04|\x93NUMPY|\x89(PNG|HDF)|%PDF-|SQLite format 3")


class TextJoin:
    """One merge, to which each output is added in its turn."""

    def __init__(self, out: BinaryIO, target: str, is_one_shard: bool, has_headers: bool) -> None:
        self._out, self._is_one_shard, self._has_headers = out, is_one_shard, has_headers
        self._codec = codec_named(target)
        self._kind = kinds.kind_named(target)
        self._may_be_text = kinds.holds_text(target)
        self._header: tuple[bytes, str] | None = None  # and whose it is

    def add(self, path: str) -> None:
        codec = codec_in(path) if self._may_be_text or self._codec else ""
        chunks = unpacked(path) if codec else _raw_chunks(path)
        try:
            first = next(chunks, b"")
            self._check_joinable(path, first)
            is_text = self._may_be_text and b"\0" not in first[:8192]
            start = len(codecs.BOM_UTF8) if is_text and first.startswith(codecs.BOM_UTF8) else 0
            start += self._repeated_header(path, first[start:])
            rest = itertools.chain([first[start:]], chunks)
            if codec == self._codec and not (codec and start):
                self._pass_through(path, start, rest if codec else None, is_text)
            else:
                self._convert(rest, is_text)
        except DamagedError as error:
            raise OutlastError(f"{shown(path)} is {error}. Run that shard again with --redo.") from None
        # Starts the write to disk now, so that the sync at the end has little left to wait for.
        os.posix_fadvise(self._out.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def _check_joinable(self, path: str, head: bytes) -> None:
        if self._is_one_shard:
            return
        if _WITH_ONE_HEADER.match(head):
            raise OutlastError(f"{shown(path)}: files of its format {CANNOT_JOIN}.")
        if self._kind == "jsonl" and rows.is_json_document(head):
            raise OutlastError(f"{shown(path)}:1: {rows.NOT_JSON_LINES}. Fix the script, and use --redo.")

    def _repeated_header(self, path: str, head: bytes) -> int:
        """How many bytes to leave out at its start. The first header is kept, and the others must equal it."""
        if not self._has_headers or not (own := _header(head)):
            return 0
        if self._header is None:
            self._header = own, path
            return 0
        if own.rstrip(b"\r\n") != self._header[0].rstrip(b"\r\n"):
            raise OutlastError(
                f"{shown(path)}:1: its header differs from that of {shown(self._header[1])}. "
                "Each shard's output must start with the same header. Make them agree, and use --redo; or, for a "
                "script that writes none, put `header: false` in `shards`."
            )
        return len(own)

    def _pass_through(self, path: str, start: int, content: Iterable[bytes] | None, is_text: bool) -> None:
        """The `content` of a packed one is read all the same, so that damage shows."""
        last, fd = b"\n", self._out.fileno()
        for chunk in content or ():
            last = chunk[-1:] or last
        with open(path, "rb") as source:
            source.seek(copy_range(source, start, os.fstat(source.fileno()).st_size, fd))
            while data := source.read(CHUNK):  # whatever a stale size has hidden
                write_all(fd, data)
        if is_text and not self._codec:
            end_line(fd)
        elif is_text and last != b"\n":
            self._convert([b"\n"], is_text)

    def _convert(self, chunks: Iterable[bytes], is_text: bool) -> None:
        with open(self._out.fileno(), "wb", closefd=False) as plain, packing(plain, self._codec) as out:
            last = b"\n"
            for chunk in chunks:
                out.write(chunk)
                last = chunk[-1:] or last
            out.write(b"\n" if is_text and last != b"\n" else b"")


def _raw_chunks(path: str) -> Iterator[bytes]:
    with open(path, "rb") as file:
        yield from iter(lambda: file.read(CHUNK), b"")


def _header(head: bytes) -> bytes:
    """The first line, and more while a quoted name is open."""
    end = head.find(b"\n") + 1
    while 0 < end < _LONGEST_HEADER and head.count(b'"', 0, end) % 2:
        end = head.find(b"\n", end) + 1
    return head[: end or None]
