"""Copies of compressed inputs that can be entered anywhere, so that no shard unpacks all that is before it.

A copy is a zip file of the text, in blocks that are named by number. It only saves time: the input is the fallback.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import zipfile
from collections.abc import Callable, Iterator

from .compression import CHUNK
from .text.streams import ChunkStream, open_data

BLOCK_BYTES = 2 << 20


def path_of(cache: str, source: str, size: int, changed_at: int) -> str:
    return os.path.join(cache, hashlib.sha256(repr((source, size, changed_at)).encode()).hexdigest()[:24] + ".zip")


def write(source: str, copy: str, is_unchanged: Callable[[], bool]) -> None:
    draft = f"{copy}.{os.urandom(4).hex()}"
    try:
        with open_data(source) as text, zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as blocks:
            for number, block in enumerate(iter(lambda: text.read(BLOCK_BYTES), b"")):
                blocks.writestr(str(number), block)
        with open(draft, "rb") as file:
            os.fsync(file.fileno())
        if is_unchanged():
            os.replace(draft, copy)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)


def open_copy(copy: str) -> io.BufferedIOBase:
    def blocks_from(position: int) -> Iterator[bytes]:
        with zipfile.ZipFile(copy) as blocks:
            for number in range(position // BLOCK_BYTES, len(blocks.filelist)):
                yield blocks.read(str(number))

    return io.BufferedReader(ChunkStream(blocks_from, BLOCK_BYTES), CHUNK)
