"""What an agent and one of its workers say to each other. Both are always of the same release.

Orders are pickles on the worker's input. Its reports go into the same pipe as all that it prints, so they pass through
any `wrap`, and show exactly where one attempt's log ends.
"""

from __future__ import annotations

import binascii
import pickle
import select
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Union

from .body import Map

REPORTS_FD = 9  # a copy of the worker's output, made before any `setup` could redirect that
MOST_INLINE_BYTES = 1 << 15  # of a call or its result. More goes into a file of its own
REUSE, ONCE = "reuse", "once"  # the argument of a worker for calls
SAVED_ROWS = "saved-rows."  # and an attempt's number: a file in a `map` task's folder
REJECTS = "rejects"  # beside a shard's output

MOST_DATA_FILES = 1000  # whose digests a worker takes. There is no limit on modules

_ADVANCED, _ROWS_RUN_OUT = b".", b"?"
# What the lines of a long report begin with, but for the last; and the last. Two threads may each be sending one.
_OF_A_REPLY, _OF_READS = (b"+", b"="), (b",", b";")
_PART_BYTES = select.PIPE_BUF - 64  # so that no other writer can get between
_PICKLE_PROTOCOL = 5  # which both sides' Pythons know


class Watched(NamedTuple):
    """Which of the files that a worker opens count towards what its results are made from."""

    projects: list[str]
    run_folder: str  # whose files do not


class CallOrder(NamedTuple):
    """Make a Python call."""

    marker: str  # that the worker's reports begin with
    env: dict[str, str]  # the attempt's own variables
    call: str  # in base64
    shared: str  # the folder with its large parts
    output: str  # for a large result
    watched: Watched | None = None  # in a worker's first order, if its results are kept


class MapOrder(NamedTuple):
    """Map a shard. Its files are named by `env`."""

    marker: str
    attempt: str  # its name, since a worker may be on several
    env: dict[str, str]
    body: Map
    params: dict[str, str]  # but for `shard`
    code: str  # the folder to import from
    watched: Watched
    inputs: str  # a digest of the stage's `inputs`
    keeps_rows: bool
    keeps_progress: bool  # use the saved rows, whatever code made them
    suspects: list[int]  # the rows that have failed by themselves in earlier attempts


class WorkerReply(NamedTuple):
    """How an attempt went. Its worker lives on."""

    code: int = 0  # as if it had exited
    result: str = ""  # a call's value or exception, pickled and in base64
    has_output: bool = False
    cpu: float = 0
    peak_mb: float = 0  # of the worker, in all its life
    must_retire: bool = False  # the worker must get no other attempt
    cause: str = ""  # of a failure, unless its log tells a better one
    why: str = ""
    suspects: Sequence[int] = ()  # rows that failed by themselves, in a shard that is otherwise done
    rejects: int = 0
    attempt: str = ""  # of a `map`
    cannot_load: bool = False  # nor could it for any other shard


class FilesRead(NamedTuple):
    """What a worker has opened since its last such report."""

    files: dict[str, str]  # digests, by whole path
    variables: list[str]  # that those files read
    written: list[str]
    is_incomplete: bool = False  # it has read too many to tell of
    starts_over: bool = False  # its function was loaded anew, so what it read before no longer counts


class Advanced(NamedTuple):
    """A `map`'s function has answered, so this attempt does not hang."""

    attempt: str


class RowsRunOut(NamedTuple):
    """This attempt's last rows are about to be sent, so the worker can take another beside it."""

    attempt: str


Report = Union[WorkerReply, FilesRead, Advanced, RowsRunOut]


def order_bytes(order: CallOrder | MapOrder) -> bytes:
    return pickle.dumps(tuple(order), _PICKLE_PROTOCOL)


def report_lines(marker: str, report: Report) -> list[bytes]:
    """Each is to be written at once."""
    start = b"\0" + marker.encode()
    if isinstance(report, (Advanced, RowsRunOut)):
        return [
            start + (_ADVANCED if isinstance(report, Advanced) else _ROWS_RUN_OUT) + report.attempt.encode() + b"\n"
        ]
    text = binascii.b2a_base64(pickle.dumps(tuple(report), _PICKLE_PROTOCOL), newline=False)
    more, last = _OF_READS if isinstance(report, FilesRead) else _OF_A_REPLY
    return [
        start + (more if at + _PART_BYTES < len(text) else last) + text[at : at + _PART_BYTES] + b"\n"
        for at in range(0, len(text), _PART_BYTES)
    ]


class ReportReader:
    """Tells a worker's reports from what it prints, however the two are cut into chunks."""

    def __init__(self, marker: str) -> None:
        self._start = b"\0" + marker.encode()
        self._parts: dict[tuple[bytes, bytes], list[bytes]] = {_OF_A_REPLY: [], _OF_READS: []}
        self.unsure = b""  # it may be the beginning of a report

    def feed(self, data: bytes) -> Iterator[bytes | Report]:
        data, self.unsure = self.unsure + data, b""
        while data:
            printed, start, rest = data.partition(self._start)
            line, end, data = rest.partition(b"\n")
            if start and not end:
                self.unsure = start + rest
            elif not start and self._start.startswith(printed[(at := printed.rfind(b"\0")) :]):
                printed, self.unsure = printed[:at], printed[at:]
            if printed:
                yield printed
            if end and (report := self._take(line)):
                yield report

    def _take(self, line: bytes) -> Report | None:
        if line.startswith((_ADVANCED, _ROWS_RUN_OUT)):
            return (Advanced if line.startswith(_ADVANCED) else RowsRunOut)(line[1:].decode())
        kind = _OF_READS if line.startswith(_OF_READS) else _OF_A_REPLY
        self._parts[kind].append(line[1:])
        if line.startswith(kind[0]):
            return None
        text, self._parts[kind] = b"".join(self._parts[kind]), []
        return (FilesRead if kind is _OF_READS else WorkerReply)._make(pickle.loads(binascii.a2b_base64(text)))
