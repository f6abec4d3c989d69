"""What the journal comes to up to some line, so that only the rest has to be read.

The file holds a header line, the pages of the index of attempts, the run's state and its timeline. It is no part of
the run folder's format: one that is missing, damaged, of another journal or written by other code is passed over.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import sys
import weakref
import zlib
from array import array
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from ..base.clock import LOADED_AT
from ..base.io import records
from ..core.state.run import RunState
from ..protocol.facts import Position
from ..protocol.programs import code_root
from ..rundir.folder import RunFolder
from .journal import Bookmark
from .timeline import Timeline
from .unpickling import load_records

_HEADER_BYTES, _READ_BYTES = 4096, 1 << 18
_PACKAGES = ("base", "core", "protocol", "store")  # whose code makes what a snapshot holds


class SnapshotError(Exception):
    """There is none that can be used."""


class _Part(NamedTuple):
    """A stretch of the snapshot's file."""

    offset: int
    length: int
    checksum: int


class SnapshotFile:
    """Keeps its file open. Any call may raise SnapshotError, as on NFS once another host has replaced that file."""

    def __init__(self, folder: RunFolder) -> None:
        with _as_snapshot_error():
            self._fd = os.open(folder.snapshot, os.O_RDONLY)
            weakref.finalize(self, os.close, self._fd)
            header = records.decode(os.pread(self._fd, _HEADER_BYTES, 0).partition(b"\n")[0])
            if header["code"] != code_checksum():
                raise ValueError("other code wrote it")
            self.session: str = header["session"]
            self.bookmark = Bookmark(Position(*header["position"]), header["line"], header["ending"].encode())
            self._state, self._timeline = _Part(*header["state"]), _Part(*header["timeline"])
            if not self.bookmark.is_in(folder):
                raise ValueError("the journal is not what it was")

    def state(self) -> RunState:
        state: RunState = self._load(self._state)
        return state

    def timeline(self) -> Timeline:
        loaded: tuple[Timeline, array[int]] = self._load(self._timeline)
        timeline, pages = loaded  # each page's `_Part`, end to end

        def stored(page: int) -> bytes:
            part = pages[page * len(_Part._fields) : (page + 1) * len(_Part._fields)]
            return b"".join(self._read(_Part(*part))) if part else b""

        timeline.ended.stored = stored
        return timeline

    def _read(self, part: _Part) -> Iterator[bytes]:
        """The checksum is compared after the last piece."""
        checksum, end = 0, part.offset + part.length
        with _as_snapshot_error():
            for offset in range(part.offset, end, _READ_BYTES):
                data = os.pread(self._fd, min(_READ_BYTES, end - offset), offset)
                checksum = zlib.crc32(data, checksum)
                yield data
            if checksum != part.checksum:
                raise ValueError("wrong checksum")

    def _load(self, part: _Part) -> Any:
        for _ in self._read(part):  # to check it first
            pass
        with _as_snapshot_error(), open(self._fd, "rb", closefd=False) as file:
            file.seek(part.offset)
            return load_records(file)


def save(folder: RunFolder, bookmark: Bookmark, state: RunState, timeline: Timeline) -> None:
    """The state must be the journal's alone. Raises OSError, or SnapshotError."""
    code = code_checksum()
    with records.replacing(folder.snapshot, 0o644) as fd:
        os.lseek(fd, _HEADER_BYTES, os.SEEK_SET)
        timeline.ended.pack()
        pages = [_write(timeline.ended.chunks(page), fd) for page in range(timeline.ended.page_count)]
        header = {
            "code": code,
            "session": state.plan.session,
            "position": bookmark.position,
            "line": bookmark.line,
            "ending": bookmark.ending.decode(),
            "state": _dump(state, fd),
            "timeline": _dump((timeline, array("Q", chain.from_iterable(pages))), fd),
        }
        os.lseek(fd, 0, os.SEEK_SET)
        records.write_all(fd, records.encode(header))


@functools.cache
def code_checksum() -> int:
    """So that no change to the state's classes, or to what a fact does, can leave a snapshot wrong."""
    checksum, root = zlib.crc32(repr((sys.version_info[:2], sys.byteorder)).encode()), Path(code_root(), "outlast")
    for file in (file for package in _PACKAGES for file in sorted((root / package).rglob("*.py"))):
        checksum = zlib.crc32(file.read_bytes(), checksum)
        if file.stat().st_ctime > LOADED_AT:
            raise SnapshotError("outlast has been replaced since this process loaded it")
    return checksum


class _PartWriter:
    """Sums up what goes through it, since a state's pickle is too large to be held beside the state."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self.part = _Part(os.lseek(fd, 0, os.SEEK_CUR), 0, 0)

    def write(self, data: bytes) -> None:
        view, (offset, length, checksum) = memoryview(data).cast("B"), self.part
        records.write_all(self._fd, view)
        self.part = _Part(offset, length + len(view), zlib.crc32(view, checksum))


class _Pickler(pickle.Pickler):
    """Writes an array from its own memory. Otherwise a copy of every column would be held until the end."""

    def reducer_override(self, value: object) -> Any:
        return (array, (value.typecode, pickle.PickleBuffer(value))) if type(value) is array else NotImplemented


def _write(data: bytes, fd: int) -> _Part:
    writer = _PartWriter(fd)
    writer.write(data)
    return writer.part


def _dump(value: object, fd: int) -> _Part:
    writer = _PartWriter(fd)
    _Pickler(writer, protocol=5).dump(value)
    return writer.part


@contextlib.contextmanager
def _as_snapshot_error() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, pickle.UnpicklingError) as error:
        raise SnapshotError(str(error)) from error
