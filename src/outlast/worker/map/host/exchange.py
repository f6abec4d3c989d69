"""What a `map`'s worker and the function's process say to each other. Each part goes behind its length."""

from __future__ import annotations

import io
import os
import pickle
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ....base.errors import Reject
from ....protocol.body import Map
from ....protocol.worker import FilesRead, Watched
from ...serving import flush_output
from .. import returned_rows
from ..failures import Failed

LENGTH_BYTES = 8


class Start(NamedTuple):
    """The first thing that the process is told."""

    body: Map
    params: dict[str, str]
    folder: str  # to import from
    metrics: str  # a file of its own
    watched: Watched


class Request(NamedTuple):
    """A batch."""

    rows: bytes  # pickled, while the batch before was being mapped
    env: dict[str, str]  # what has changed since the last
    is_queued: bool = False  # behind another. If that fails, this one is dropped without an answer
    number: int = 0  # that its answer has too


class Returned(NamedTuple):
    """What the function has made of a batch."""

    rows: bytes  # as `returned_rows` has them, with None for each reject. They travel as a part of their own
    metrics: bytes  # the lines that were recorded meanwhile
    cpu: float  # of this process so far
    rejects: Sequence[tuple[int, str]] = ()  # each one's place in the batch, and why


class Loaded(NamedTuple):
    """The function is ready."""

    metrics: bytes


def framed(message: Start | Request) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(LENGTH_BYTES, "big") + data


def length_in(head: bytes | bytearray) -> int:
    return int.from_bytes(head, "big")


def copy_rows(returned: Any, given: int, buffer: io.BytesIO) -> list[tuple[int, str]]:
    """Of what the function has returned for so many rows. Returns its rejects. Raises TypeError."""
    if isinstance(returned, Reject) and given == 1:
        returned = [returned]
    if returned is None or isinstance(returned, (str, bytes, Mapping, Reject)) or hasattr(returned, "columns"):
        raise TypeError(f"the function returned {type(returned).__name__}, and must return a list of rows")
    rows = list(returned)
    rejects = [(place, str(row)) for place, row in enumerate(rows) if isinstance(row, Reject)]
    if rejects and len(rows) != given:
        raise TypeError(
            f"the function returned a Reject among {len(rows)} rows for {given}, so it is not clear which row it means"
        )
    for place, _ in rejects:
        rows[place] = None
    buffer.seek(0)
    returned_rows.dump(rows, buffer)
    return rejects


class Answerer:
    """Answers each request once, and tells with each answer what has been read for it."""

    def __init__(self, answers: int, metrics: str) -> None:
        self._answers, self._pid = os.fdopen(answers, "wb"), os.getpid()
        self._metrics = os.open(metrics, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
        os.environ["OUTLAST_METRICS"] = metrics
        self.reads: list[FilesRead] = []

    def answer(self, answer: Loaded | Returned | Failed, buffer: io.BytesIO | None = None, number: int = 0) -> None:
        """`buffer` has the rows, up to its position."""
        flush_output()
        if os.getpid() != self._pid:  # the user's code has forked, and both have returned
            os._exit(0)
        reads = [self.reads.pop(0) for _ in range(len(self.reads))]  # the user's threads may be adding more
        buffer = buffer or io.BytesIO()
        try:
            with buffer.getbuffer() as whole, whole[: buffer.tell()] as rows:
                for part in (pickle.dumps((number, answer, reads)), rows):
                    self._answers.writelines([len(part).to_bytes(LENGTH_BYTES, "big"), part])
            self._answers.flush()
        except BrokenPipeError:  # the worker has been killed
            os._exit(1)

    def returned(self, rejects: list[tuple[int, str]], metrics: bytes = b"") -> Returned:
        return Returned(b"", metrics + self.take_metrics(), sum(os.times()[:4]), rejects)

    def take_metrics(self) -> bytes:
        if not (size := os.lseek(self._metrics, 0, os.SEEK_END)):
            return b""
        lines = os.pread(self._metrics, size, 0)
        os.ftruncate(self._metrics, 0)
        return lines
