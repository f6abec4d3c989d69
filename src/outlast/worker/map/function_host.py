"""The process that loads a `map`'s function and calls it. It is all that a deadly row can kill.

Run as `function_host REQUESTS_FD ANSWERS_FD FOLDER CALL METRICS RUN_FOLDER PROJECT...`.
"""

from __future__ import annotations

import functools
import importlib
import io
import os
import pickle
import sys
from collections.abc import Callable, Mapping
from types import CoroutineType
from typing import Any, NamedTuple

from ...protocol.worker import FilesRead, Watched
from ...provenance.reads import ReadLog
from ..serving import flush_output, print_lines_at_once
from . import returned_rows
from .failures import Failed, failure_of
from .json_rows import decode

LENGTH_BYTES = 8  # before each of an answer's two parts, so that the worker reads one answer and no more


class Request(NamedTuple):
    """A batch."""

    rows: bytes  # pickled, while the batch before was being mapped
    env: dict[str, str]  # what has changed since the last
    is_queued: bool = False  # behind another. If that fails, this one is dropped without an answer


class Returned(NamedTuple):
    """What the function has made of a batch."""

    rows: bytes  # as `returned_rows` has them. They travel as a part of their own
    metrics: bytes  # the lines that were recorded meanwhile
    cpu: float  # of this process so far


class Loaded(NamedTuple):
    """The function is ready."""

    metrics: bytes


def _load(folder: str, call: str) -> Callable[[list[Any]], Any]:
    module, _, name = call.partition(":")
    if module in sys.modules and os.path.exists(os.path.join(folder, f"{module}.py")):
        raise ImportError(f"{module} is also a module of Python's own. Rename {module}.py")
    sys.path.insert(0, folder)
    found: Any = functools.reduce(getattr, name.split("."), importlib.import_module(module))
    function: Callable[[list[Any]], Any] = found() if isinstance(found, type) else found
    if not callable(function):
        raise TypeError(f"{name} cannot be called. Name a function, or a class with `__call__(self, rows)`")
    return function


@functools.cache
def _event_loop() -> Any:
    import asyncio

    return asyncio.new_event_loop()


def _rows_in(returned: Any) -> list[Any]:
    if isinstance(returned, CoroutineType):
        returned = _event_loop().run_until_complete(returned)
    if returned is None or isinstance(returned, (str, bytes, Mapping)) or hasattr(returned, "columns"):
        raise TypeError(f"the function returned {type(returned).__name__}, and must return a list of rows")
    return list(returned)


class _Answerer:
    """Answers each request once, and tells with each answer what has been read for it."""

    def __init__(self, answers: int, metrics: str) -> None:
        self._answers, self._pid = os.fdopen(answers, "wb"), os.getpid()
        self._metrics = os.open(metrics, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
        os.environ["OUTLAST_METRICS"] = metrics
        self._rows = io.BytesIO()  # used again and again, since fresh memory costs more than filling it
        self.reads: list[FilesRead] = []

    def answer(self, answer: Loaded | Returned | Failed) -> None:
        flush_output()
        if os.getpid() != self._pid:  # the user's code has forked, and both have returned
            os._exit(0)
        reads = [self.reads.pop(0) for _ in range(len(self.reads))]  # the user's threads may be adding more
        try:
            with self._rows.getbuffer() as buffer:
                rows = buffer[: self._rows.tell() if isinstance(answer, Returned) else 0]
                for part in (pickle.dumps((answer, reads)), rows):
                    self._answers.writelines([len(part).to_bytes(LENGTH_BYTES, "big"), part])
                rows.release()
            self._answers.flush()
        except BrokenPipeError:  # the worker has been killed
            os._exit(1)

    def returned(self, rows: list[Any]) -> Returned:
        times = os.times()
        self._rows.seek(0)
        returned_rows.dump(rows, self._rows)
        return Returned(b"", self.take_metrics(), sum(times[:4]))

    def take_metrics(self) -> bytes:
        if not (size := os.lseek(self._metrics, 0, os.SEEK_END)):
            return b""
        lines = os.pread(self._metrics, size, 0)
        os.ftruncate(self._metrics, 0)
        return lines


def main() -> None:
    requests_fd, answers_fd, folder, call, metrics, run_folder, *projects = sys.argv[1:]
    for fd in (requests_fd, answers_fd):
        os.set_inheritable(int(fd), False)
    requests, answerer = os.fdopen(int(requests_fd), "rb"), _Answerer(int(answers_fd), metrics)
    sys.argv[:] = [call]
    print_lines_at_once()
    ReadLog(Watched(projects, run_folder), answerer.reads.append).start()
    try:
        function = _load(folder, call)
    except BaseException as error:
        answerer.answer(failure_of(error))
        return
    answerer.answer(Loaded(answerer.take_metrics()))
    answer: Returned | Failed | None = None
    while requests.peek(1):
        request: Request = pickle.load(requests)
        if request.is_queued and isinstance(answer, Failed):
            continue
        os.environ.update(request.env)
        try:
            answer = answerer.returned(_rows_in(function(decode(pickle.loads(request.rows)))))
        except BaseException as error:
            answer = failure_of(error)
            answerer.take_metrics()  # which are of work that does not count
        answerer.answer(answer)
