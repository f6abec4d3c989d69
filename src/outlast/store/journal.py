"""The journal: a segment per lease, a line per batch of facts. A batch is there whole or not at all.

A segment's first line says how many bytes of which earlier segment it builds on. Whatever a deposed coordinator
writes beyond that is ignored.
"""

from __future__ import annotations

import functools
import gc
import os
from collections.abc import Callable, Iterator

from ..base import records
from ..base.errors import OutlastError
from ..base.records import Json
from ..base.spool import Spool
from ..core.apply import apply
from ..core.state import RunState
from ..protocol import lease
from ..protocol.codec import ProtocolError
from ..protocol.facts import Fact, LeaseOpened, Position, RunCopied, decode_fact
from ..protocol.folder import FORMAT, RunFolder


class Reader:
    """Reads the journal from its start, and then whatever has been added since the last call."""

    def __init__(self, folder: RunFolder, take: Callable[[Fact], None]) -> None:
        self._folder = folder
        self._take = take
        self._line = 0
        self.position = Position()

    def read(self, up_to: int | None = None) -> bool:
        """False if what was read earlier has since been disowned, so that the caller must start again."""
        chain = self._chain(lease.latest(self._folder.leases) if up_to is None else up_to)
        if self._is_disowned(chain):
            return False
        was_collecting = gc.isenabled()
        gc.disable()  # millions of new objects and no garbage: collecting would double the time
        try:
            for number, accepted in chain:
                if number != self.position.segment:
                    self.position, self._line = Position(number, 0), 0
                for batch in self._batches(accepted):
                    for data in batch:
                        self._take(self._decode(data))
        finally:
            if was_collecting:
                gc.enable()
        return True

    def _is_disowned(self, chain: list[tuple[int, int | None]]) -> bool:
        segment, offset = self.position
        if not segment:
            return False
        if not chain or chain[0][0] != segment:
            return True
        accepted = chain[0][1]
        return accepted is not None and accepted < offset

    def _decode(self, data: Json) -> Fact:
        try:
            return decode_fact(data)
        except ProtocolError as error:
            raise OutlastError(
                f"{self._folder.segment(self.position.segment)}:{self._line}: {error}, so a newer outlast must have "
                "written this. Upgrade to open it."
            ) from None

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
            number, accepted = header.after
        return chain[::-1]

    def _header(self, number: int) -> LeaseOpened | None:
        try:
            with open(self._folder.segment(number), "rb") as file:
                line, has_more = file.readline(), bool(file.read(1))
        except FileNotFoundError:
            return None
        try:
            return LeaseOpened.from_json(records.decode(line[:-1])[0]) if line.endswith(b"\n") else None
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
    """Appends to one lease's segment. Nothing is durable before `sync`. After an error, flush or sync again."""

    def __init__(self, folder: RunFolder, number: int) -> None:
        self._folder = folder
        self._number = number
        self._file = Spool(folder.segment(number), is_durable=True)
        self._is_listed = False  # its name is sure to be in the folder after a power loss

    @property
    def position(self) -> Position:
        return Position(self._number, self._file.size)

    def add(self, facts: list[Fact]) -> None:
        self._file.add(records.encode([fact.to_json() for fact in facts]))

    def flush(self) -> None:
        self._file.path = self._folder.segment(self._number)  # the folder may have been moved
        self._file.flush()

    def sync(self) -> None:
        self.flush()
        self._file.sync()
        if not self._is_listed:
            fd = os.open(self._folder.journal, os.O_RDONLY)
            try:
                os.fsync(fd)
            finally:
                os.close(fd)
            self._is_listed = True


def open_segment(folder: RunFolder, number: int, now: float) -> tuple[RunState, Writer]:
    """For the owner of a new lease: replay the journal, and begin a segment that builds on it. It writes nothing."""
    state = RunState()
    reader = Reader(folder, functools.partial(apply, state))
    reader.read(up_to=number - 1)
    header, writer = LeaseOpened(FORMAT, number, reader.position, now), Writer(folder, number)
    # The agents of a run that this folder was copied from are that run's, and must never be touched.
    batch: list[Fact] = [header, *([RunCopied(now)] if 0 < state.lease <= folder.inherited else [])]
    for fact in batch:
        apply(state, fact)
    writer.add(batch)
    return state, writer
