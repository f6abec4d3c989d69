"""gzip, Zstandard, xz and bzip2. Each allows streams to follow one another, so packed files can be joined as bytes."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
from collections.abc import Callable, Generator, Iterator
from typing import Any, BinaryIO

from . import extras
from .urls import open_bytes

CHUNK = 1 << 20
_PACKED_CHUNK = 1 << 16  # what is left of it is copied at the end of each stream
# A codec is known by its suffix. pzstd begins with a frame that is to be skipped.
_MAGIC = {
    ".gz": rb"\x1f\x8b",
    ".zst": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    ".xz": rb"\xfd7zXZ\x00",
    ".bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
}
_NAMES = {".gz": "gzip", ".zst": "Zstandard", ".xz": "xz", ".bz2": "bzip2"}
_MAGIC_BYTES = 10
_WINDOW_LOG = 31  # `zstd --long=31`, as large public dumps are packed
_XZ_PRESET = 3  # higher ones take over 100 MB


class DamagedError(Exception):
    """A file that is cut short, or is not what it begins as."""


def codec_named(path: str) -> str:
    """The codec that a file's name claims, as its suffix; or empty."""
    suffix = os.path.splitext(path.lower())[1]
    return suffix if suffix in _MAGIC else ""


def codec_in(path: str) -> str:
    """The codec that a file's first bytes show, as its suffix; or empty."""
    with open_bytes(path) as file:
        return _codec_of(file.read(_MAGIC_BYTES))


def _codec_of(head: bytes) -> str:
    return next((codec for codec, magic in _MAGIC.items() if re.match(magic, head)), "")


def unpacked(path: str) -> Generator[bytes, None, None]:
    """A file's content in chunks, whether it is packed or not. It may be a pipe."""
    with open_bytes(path) as raw:
        codec = _codec_of(raw.peek(_MAGIC_BYTES))
        if codec in ("", ".gz"):
            file = _library(codec).open(raw) if codec else raw
            chunks = iter(lambda: file.read(CHUNK), b"")
        else:
            chunks = _in_whole_chunks(_streams(raw, _decompressor_for(codec), is_padded=codec == ".xz"))
        try:
            yield from chunks
        except Exception as error:  # each library has errors of its own
            if not codec or getattr(error, "errno", None):
                raise
            raise DamagedError(f"damaged {_NAMES[codec]} ({error})") from None


def _decompressor_for(codec: str) -> Callable[[], Any]:
    if codec == ".zst":
        zstd = extras.zstd()
        return lambda: zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: _WINDOW_LOG})
    library = _library(codec)
    return lambda: library.LZMADecompressor(library.FORMAT_XZ) if codec == ".xz" else library.BZ2Decompressor()


def _streams(raw: BinaryIO, new_decompressor: Callable[[], Any], is_padded: bool) -> Iterator[bytes]:
    """One after another. `bz2.open` and `lzma.open` take a later stream that is damaged for the end of the file."""
    data = b""
    while data := data or raw.read(_PACKED_CHUNK):
        if is_padded and not (data := data.lstrip(b"\0")):
            continue
        decompressor = new_decompressor()
        yield decompressor.decompress(data, CHUNK)
        while not decompressor.eof:
            data = b""
            if decompressor.needs_input and not (data := raw.read(_PACKED_CHUNK)):
                raise EOFError("it ends in the middle of a stream")
            yield decompressor.decompress(data, CHUNK)
        data = decompressor.unused_data


def _in_whole_chunks(parts: Iterator[bytes]) -> Iterator[bytes]:
    """Readers tell a file's encoding from its first chunk, and take an empty one for the end."""
    chunk = bytearray()
    for part in parts:
        chunk += part
        if len(chunk) >= CHUNK:
            yield bytes(chunk)
            chunk.clear()
    if chunk:
        yield bytes(chunk)


def packing(out: BinaryIO, codec: str) -> Any:
    """A file that adds one stream to `out`, and leaves that open."""
    if not codec:
        return contextlib.nullcontext(out)
    if codec == ".gz":
        return _library(codec).GzipFile(fileobj=out, mode="wb", compresslevel=6, filename="", mtime=0)
    if codec == ".zst":
        zstd = extras.zstd()
        return zstd.open(out, "wb", options={zstd.CompressionParameter.checksum_flag: 1})
    return _library(codec).open(out, "wb", **({"preset": _XZ_PRESET} if codec == ".xz" else {}))


def _library(codec: str) -> Any:
    return importlib.import_module({".gz": "gzip", ".xz": "lzma", ".bz2": "bz2"}[codec])
