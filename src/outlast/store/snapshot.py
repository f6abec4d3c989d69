"""What the journal comes to up to some line, so that only the rest has to be read.

The file holds a header line, the run's state, its chronicle, and the pages of its index of attempts. It is no part of
the run folder's format: one that is missing, damaged, of another journal or written by other code is passed over.
"""

from __future__ import annotations

import contextlib
import functools
import gzip
import importlib.resources
import io
import os
import pickle
import sys
import weakref
import zlib
from array import array
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

from ..base import records
from ..core.state import RunState
from ..protocol.facts import Position
from ..protocol.folder import RunFolder
from .chronicle import Chronicle
from .journal import Bookmark
from .unpickling import load_records

_LONGEST_HEADER = 4096
_PACKAGES = ("base", "core", "protocol", "store")  # whose code makes what a snapshot holds


class SnapshotError(Exception):
    """There is none that can be used."""


class _Part(NamedTuple):
    """Of the file, after its header."""

    offset: int
    length: int
    checksum: int


class Snapshot:
    """Keeps its file open, so that a newer one does not disturb it. Any call may raise SnapshotError."""

    def __init__(self, folder: RunFolder) -> None:
        with _as_snapshot_error():
            self._fd = os.open(folder.snapshot, os.O_RDONLY)
            weakref.finalize(self, os.close, self._fd)
            line = os.pread(self._fd, _LONGEST_HEADER, 0).partition(b"\n")[0]
            header, self._start = records.decode(line), len(line) + 1
            if header["code"] != code_checksum():
                raise ValueError("other code wrote it")
            self.session: str = header["session"]
            self.bookmark = Bookmark(Position(*header["position"]), header["line"], header["ending"].encode())
            self._state, self._chronicle = _Part(*header["state"]), _Part(*header["chronicle"])
            if not self.bookmark.is_in(folder):
                raise ValueError("the journal is not what it was")

    def state(self) -> RunState:
        state: RunState = self._load(self._state)
        return state

    def chronicle(self) -> Chronicle:
        loaded: tuple[Chronicle, array[int], array[int]] = self._load(self._chronicle)
        chronicle, offsets, checksums = loaded
        first = self._chronicle.offset + self._chronicle.length

        def stored(page: int) -> bytes:
            if page >= len(checksums):
                return b""
            return self._read(_Part(first + offsets[page], offsets[page + 1] - offsets[page], checksums[page]))

        chronicle.ended.stored = stored
        return chronicle

    def _read(self, part: _Part) -> bytes:
        with _as_snapshot_error():
            data = os.pread(self._fd, part.length, self._start + part.offset)
            if zlib.crc32(data) != part.checksum:
                raise ValueError("wrong checksum")
            return data

    def _load(self, part: _Part) -> Any:
        with _as_snapshot_error(), gzip.GzipFile(fileobj=io.BytesIO(self._read(part))) as file:
            return load_records(file)  # type: ignore[arg-type]


def save(folder: RunFolder, bookmark: Bookmark, state: RunState, chronicle: Chronicle) -> None:
    """The state must be the journal's alone. Raises OSError, or SnapshotError if an earlier one's page is damaged."""
    index, lengths, checksums = chronicle.ended, list[int](), array("L")
    index.pack()
    for page in map(index.chunks, range(index.page_count)):
        lengths.append(len(page))
        checksums.append(zlib.crc32(page))
    first, second = _dump(state), _dump((chronicle, array("Q", accumulate(lengths, initial=0)), checksums))
    header = {
        "code": code_checksum(),
        "session": state.plan.session,
        "position": bookmark.position,
        "line": bookmark.line,
        "ending": bookmark.ending.decode(),
        "state": _Part(0, len(first), zlib.crc32(first)),
        "chronicle": _Part(len(first), len(second), zlib.crc32(second)),
    }
    with records.replacing(folder.snapshot, 0o644) as fd:
        records.write_all(fd, records.encode(header) + first + second)
        for page in map(index.chunks, range(index.page_count)):
            records.write_all(fd, page)


@functools.cache
def code_checksum() -> int:
    """So that no change to the state's classes, or to what a fact does, can leave a snapshot wrong."""
    checksum, root = zlib.crc32(repr(sys.version_info[:2]).encode()), importlib.resources.files("outlast")
    for package in _PACKAGES:
        for file in sorted(root.joinpath(package).iterdir(), key=lambda each: each.name):
            if file.name.endswith(".py"):
                checksum = zlib.crc32(file.read_bytes(), checksum)
    return checksum


def _dump(value: object) -> bytes:
    packed = io.BytesIO()
    with gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=1) as file:
        pickle.dump(value, file, protocol=5)
    return packed.getvalue()


@contextlib.contextmanager
def _as_snapshot_error() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, pickle.UnpicklingError) as error:
        raise SnapshotError(str(error)) from error
