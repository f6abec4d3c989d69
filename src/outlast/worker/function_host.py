"""The process that loads a `map`'s function and calls it. It is all that a deadly row can kill.

Run as `function_host REQUESTS_FD ANSWERS_FD FOLDER CALL METRICS`.
"""

from __future__ import annotations

import functools
import importlib
import os
import pickle
import re
import socket
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..agent.signatures import DISK_FULL, SIGNATURES
from ..base.patience import may_pass
from ..protocol.causes import Cause, Hint
from .encoding import encode
from .serving import flush_output, print_lines_at_once, spoils_the_gpu

_OF_THE_SITE = [
    each.pattern for each in SIGNATURES if each.cause in (Cause.TRANSIENT, Cause.NODE_FAULT) or each.hint is Hint.FINAL
]
_OF_THE_SITE += [DISK_FULL, r"RateLimitError|Too Many Requests|Service Unavailable|Bad Gateway|Gateway Time-?out"]


class Request(NamedTuple):
    """A batch."""

    rows: list[Any]
    kind: str  # of the output
    env: dict[str, str]  # what has changed since the last


class Mapped(NamedTuple):
    """What a batch has made."""

    payload: bytes
    rows_out: int
    metrics: bytes  # the lines that were recorded meanwhile
    cpu: float  # of this process so far


class Failed(NamedTuple):
    """Why a batch, or the loading, has made nothing."""

    error: str  # one line
    trace: str = ""
    is_of_the_site: bool = False  # it speaks of the network, a disk or hardware, and so says nothing about the rows
    is_deadly: bool = False  # the process is gone, or of no more use
    code: int = 1


def _load(folder: str, call: str) -> Callable[[list[Any]], Any]:
    module, _, name = call.partition(":")
    sys.path.insert(0, folder)
    found: Any = functools.reduce(getattr, name.split("."), importlib.import_module(module))
    function: Callable[[list[Any]], Any] = found() if isinstance(found, type) else found
    if not callable(function):
        raise TypeError(f"{name} cannot be called. Name a function, or a class with `__call__(self, rows)`")
    return function


def _rows_in(returned: Any) -> list[Any]:
    if returned is None or isinstance(returned, (str, bytes, Mapping)) or hasattr(returned, "columns"):
        raise TypeError(f"the function returned {type(returned).__name__}, and must return a list of rows")
    return list(returned)


def _failed(error: BaseException) -> Failed:
    trace, chain = traceback.format_exc(), list[BaseException]()
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or link.__context__
    said = "".join(line for each in chain for line in traceback.format_exception_only(type(each), each))
    is_of_the_network = any(
        isinstance(each, (ConnectionError, TimeoutError, socket.gaierror, socket.timeout)) for each in chain
    )
    is_of_the_site = is_of_the_network or may_pass(error) or any(re.search(each, said) for each in _OF_THE_SITE)
    line = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
    return Failed(line, trace, is_of_the_site, spoils_the_gpu(said))


class _Answerer:
    """Answers each request once."""

    def __init__(self, answers: int, metrics: str) -> None:
        self._answers, self._pid = os.fdopen(answers, "wb"), os.getpid()
        self._metrics = os.open(metrics, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
        os.environ["OUTLAST_METRICS"] = metrics

    def answer(self, answer: Mapped | Failed) -> None:
        flush_output()
        if os.getpid() != self._pid:  # the user's code has forked, and both have returned
            os._exit(0)
        pickle.dump(answer, self._answers)
        self._answers.flush()

    def mapped(self, payload: bytes, count: int) -> Mapped:
        times = os.times()
        return Mapped(payload, count, self.take_metrics(), sum(times[:4]))

    def take_metrics(self) -> bytes:
        if not (size := os.lseek(self._metrics, 0, os.SEEK_END)):
            return b""
        lines = os.pread(self._metrics, size, 0)
        os.ftruncate(self._metrics, 0)
        return lines


def main() -> None:
    requests_fd, answers_fd, folder, call, metrics = sys.argv[1:]
    for fd in (requests_fd, answers_fd):
        os.set_inheritable(int(fd), False)
    requests, host = os.fdopen(int(requests_fd), "rb"), _Answerer(int(answers_fd), metrics)
    sys.argv[:] = [call]
    print_lines_at_once()
    try:
        function = _load(folder, call)
    except BaseException as error:
        host.answer(_failed(error))
        return
    host.answer(host.mapped(b"", 0))
    while requests.peek(1):
        request: Request = pickle.load(requests)
        os.environ.update(request.env)
        try:
            answer: Mapped | Failed = host.mapped(*encode(_rows_in(function(request.rows)), request.kind))
        except BaseException as error:
            answer = _failed(error)
            host.take_metrics()  # which are of work that does not count
        host.answer(answer)
