"""The journal: a segment per lease, a line per batch of facts. A batch is there whole or not at all.

A segment's first line says how many bytes of which earlier segment it builds on. Whatever a deposed coordinator
writes beyond that is ignored.
"""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..base import records
from ..base.errors import OutlastError
from ..base.records import Json
from ..protocol import lease
from .folder import FORMAT, RunFolder


class Position(NamedTuple):
    segment: int = 0
    offset: int = 0


class Reader:
    """Reads the journal from its start, and then whatever has been added since the last call."""

    def __init__(self, folder: RunFolder, apply: Callable[[Json], None]) -> None:
        self._folder = folder
        self._apply = apply
        self._line = 0
        self.position = Position()

    def read(self, up_to: int | None = None) -> bool:
        """False if what was read earlier has since been disowned, so that the caller must start again."""
        chain = self._chain(lease.latest(self._folder.leases) if up_to is None else up_to)
        was_collecting = gc.isenabled()
        gc.disable()  # millions of new objects and no garbage: collecting would double the time
        try:
            if self.position.segment and (
                not chain or chain[0][0] != self.position.segment or (chain[0][1] or 1 << 62) < self.position.offset
            ):
                return False
            for number, accepted in chain:
                if number != self.position.segment:
                    self.position, self._line = Position(number, 0), 0
                for batch in self._batches(accepted):
                    for fact in batch:
                        self._apply(fact)
        finally:
            if was_collecting:
                gc.enable()
        return True

    def _chain(self, number: int) -> list[tuple[int, int | None]]:
        """The segments that count and are not yet behind us, each with its accepted length."""
        chain: list[tuple[int, int | None]] = []
        accepted = None
        while number >= max(self.position.segment, 1):
            header = self._header(number)
            if header is None and accepted is not None:
                raise _damage(self._folder.segment(number), 1, "is missing or damaged")
            if header is None:  # its owner died before writing anything
                number -= 1
                continue
            chain.append((number, accepted))
            number, accepted = header["after"]
        return chain[::-1]

    def _header(self, number: int) -> Json | None:
        try:
            with open(self._folder.segment(number), "rb") as file:
                line, has_more = file.readline(), bool(file.read(1))
        except FileNotFoundError:
            return None
        try:
            return dict(records.decode(line[:-1])[0]) if line.endswith(b"\n") else None
        except ValueError:
            if has_more:
                raise _damage(self._folder.segment(number), 1, "is damaged") from None
            return None

    def _batches(self, accepted: int | None) -> Iterator[list[Json]]:
        number, offset = self.position
        path = self._folder.segment(number)
        with open(path, "rb") as file:
            file.seek(offset)
            while accepted is None or offset < accepted:
                line = file.readline()
                try:
                    if not line.endswith(b"\n"):
                        raise EOFError
                    batch = records.decode(line[:-1])
                except (EOFError, ValueError) as error:
                    if accepted is None and (isinstance(error, EOFError) or not file.read(1)):
                        return  # torn by a crash, or still being written
                    raise _damage(path, self._line + 1, "is damaged" if line else "is missing") from None
                offset += len(line)
                self._line += 1
                self.position = Position(number, offset)
                yield batch


def _damage(path: str, line: int, what: str) -> OutlastError:
    return OutlastError(
        f"{path}:{line}: this line of the journal {what}, so the run's history cannot be trusted. "
        "Restore the file from a backup, or start a new run with --dir."
    )


class Writer:
    def __init__(self, folder: RunFolder, number: int) -> None:
        self._folder = folder
        self._number = number
        self._file = records.Appender(folder.segment(number))

    def header(self, after: Position, now: float) -> Json:
        return {"t": "open", "format": FORMAT, "lease": self._number, "after": list(after), "at": now}

    @property
    def position(self) -> Position:
        return Position(self._number, self._file.written)

    def append(self, facts: list[Json]) -> None:
        is_new = not self._file.written
        self._file.append(records.encode(facts))
        if is_new:
            fd = os.open(self._folder.journal, os.O_RDONLY)
            try:
                os.fsync(fd)
            finally:
                os.close(fd)

    def sync(self) -> None:
        self._file.sync()
