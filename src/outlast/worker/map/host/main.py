"""Calls the function with one batch after another. Run as `main REQUESTS_FD ANSWERS_FD`."""

from __future__ import annotations

import functools
import io
import os
import pickle
import sys
from types import CoroutineType
from typing import Any, BinaryIO

from ....base.errors import Reject
from ....provenance.reads import ReadLog
from ...serving import print_lines_at_once
from ..failures import Failed, failure_of
from ..json_rows import decode
from . import loading
from .exchange import LENGTH_BYTES, Answerer, Loaded, Request, Returned, Start, copy_rows, length_in


@functools.cache
def _event_loop() -> Any:
    import asyncio

    return asyncio.new_event_loop()


def _call(function: loading.Function, rows: list[Any]) -> Any:
    is_one_row = len(rows) == 1  # the function may change the list
    try:
        returned = function(rows)
        return _event_loop().run_until_complete(returned) if isinstance(returned, CoroutineType) else returned
    except Reject as reject:
        if is_one_row:
            return reject
        raise


def _receive(requests: BinaryIO) -> Any:
    """None once the worker has no more."""
    head = requests.read(LENGTH_BYTES)
    return pickle.loads(requests.read(length_in(head))) if head else None


def _serve(start: Start, requests: BinaryIO, answerer: Answerer) -> None:
    try:
        function = loading.build(loading.find(start.folder, start.body.call), start.body.call)
    except BaseException as error:
        answerer.answer(failure_of(error))
        return
    answerer.answer(Loaded(answerer.take_metrics()))
    answer: Returned | Failed | None = None
    buffer = io.BytesIO()  # used again and again, since fresh memory costs more than filling it
    request: Request
    while request := _receive(requests):
        if request.is_queued and isinstance(answer, Failed):
            continue
        os.environ.update(request.env)
        try:
            rows = decode(pickle.loads(request.rows))
            given = len(rows)
            answer = answerer.returned(copy_rows(_call(function, rows), given, buffer))
        except BaseException as error:
            answer = failure_of(error)
            answerer.take_metrics()  # which are of work that does not count
        answerer.answer(answer, buffer if isinstance(answer, Returned) else None)


def main() -> None:
    requests_fd, answers_fd = map(int, sys.argv[1:])
    for fd in (requests_fd, answers_fd):
        os.set_inheritable(fd, False)
    requests = os.fdopen(requests_fd, "rb")
    start: Start = _receive(requests)
    answerer = Answerer(answers_fd, start.metrics)
    sys.argv[:] = [start.body.call]
    print_lines_at_once()
    ReadLog(start.watched, answerer.reads.append).start()
    if start.body.has_a_window:
        from .concurrent_calls import serve

        serve(start, requests, answerer)
    else:
        _serve(start, requests, answerer)
