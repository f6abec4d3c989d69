"""A dataset's text as UTF-8 bytes, however it was saved. Shards are ranges of these bytes."""

from __future__ import annotations

import codecs
import io
import itertools
import json
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from ..compression import CHUNK, DamagedError, codec_in, unpacked
from ..kinds import head_of
from ..urls import open_bytes

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

HEAD_BYTES = 1 << 16


class ChunkStream(io.RawIOBase):
    """A file over chunks that can be begun only at multiples of `step` or, without one, at the start."""

    def __init__(self, chunks_from: Callable[[int], Iterator[bytes]], step: int = 0) -> None:
        self._chunks_from, self._step = chunks_from, step
        self._chunks: Iterator[bytes] | None = None
        self._chunk, self._chunk_at, self._position = memoryview(b""), 0, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (self._position if whence == io.SEEK_CUR else 0)
        return self._position

    def readinto(self, buffer: WriteableBuffer) -> int:
        nearest = self._position - self._position % self._step if self._step else 0
        if self._chunks is None or self._position < self._chunk_at or nearest > self._chunk_at + len(self._chunk):
            self._chunks, self._chunk, self._chunk_at = self._chunks_from(nearest), memoryview(b""), nearest
        while self._position >= self._chunk_at + len(self._chunk):
            if (chunk := next(self._chunks, None)) is None:
                return 0
            self._chunk, self._chunk_at = memoryview(chunk), self._chunk_at + len(self._chunk)
        target = memoryview(buffer)
        data = self._chunk[self._position - self._chunk_at :][: len(target)]
        target[: len(data)] = data
        self._position += len(data)
        return len(data)


def is_direct(path: str) -> bool:
    """Whether the bytes on disk are the text's own, so that any range can be read without what is before it."""
    return not codec_in(path) and _is_plain(head_of(path, HEAD_BYTES))


def open_data(path: str) -> io.BufferedIOBase:
    if is_direct(path):
        return open_bytes(path)
    return io.BufferedReader(ChunkStream(lambda _: text_chunks(path)), CHUNK)


def text_chunks(path: str) -> Iterator[bytes]:
    """The file unpacked, as UTF-8, and with newlines if its lines end in a lone CR."""
    rest = unpacked(path)
    first = next(rest, b"")
    chunks, encoding = itertools.chain([first], rest), json.detect_encoding(first)
    if _is_plain(first[:HEAD_BYTES]):
        yield from chunks
        return
    is_utf8 = encoding.startswith("utf-8")
    texts = codecs.iterdecode(chunks, "utf-8" if is_utf8 else encoding, "surrogateescape" if is_utf8 else "strict")
    has_cr_line_ends = None  # the first chunk decides
    try:
        for text in texts:
            if has_cr_line_ends is None:
                has_cr_line_ends = "\n" not in text[:HEAD_BYTES] and "\r" in text
            yield (text.replace("\r", "\n") if has_cr_line_ends else text).encode(errors="surrogateescape")
    except UnicodeError:
        raise DamagedError(f"neither UTF-8 nor {encoding.upper()} text") from None


def _is_plain(head: bytes) -> bool:
    has_cr_line_ends = b"\r" in head[:-1] and b"\n" not in head
    return json.detect_encoding(head).startswith("utf-8") and not has_cr_line_ends
