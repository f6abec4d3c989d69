"""Makes each call as soon as it is asked for: on one event loop if the function is `async`, and else on threads."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import inspect
import io
import os
import pickle
import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

from ....base import recording
from ....base.errors import Reject
from ...serving import flush_output
from ..failures import failure_of, timed_out
from ..json_rows import decode
from . import loading
from .exchange import LENGTH_BYTES, Answerer, Loaded, Request, Start, copy_rows, length_in

_Copied = tuple[io.BytesIO, list[tuple[int, str]]]  # the rows, and the rejects


def _is_async(found: Any) -> bool:
    """Of a function, a class or an instance."""
    kind = found if isinstance(found, type) else type(found)
    return inspect.iscoroutinefunction(found) or inspect.iscoroutinefunction(kind.__call__)


class _Caller:
    """The worker decides how many calls there are at once."""

    def __init__(self, function: loading.Function, timeout: float | None, answerer: Answerer) -> None:
        self._function, self._timeout, self._answerer = function, timeout, answerer
        self._is_async = _is_async(function)
        self._threads = ThreadPoolExecutor(sys.maxsize)  # one whose call has timed out is lost to us
        self._calls: set[asyncio.Task[None]] = set()
        self.has_lost_threads = False

    async def serve(self, requests: BinaryIO) -> None:
        reader = asyncio.StreamReader()
        await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), requests)
        with contextlib.suppress(asyncio.IncompleteReadError):
            while True:
                request: Request = pickle.loads(
                    await reader.readexactly(length_in(await reader.readexactly(LENGTH_BYTES)))
                )
                os.environ.update(request.env)
                self._calls.add(call := asyncio.ensure_future(self._answer(request)))
                call.add_done_callback(self._calls.discard)
        self.has_lost_threads |= bool(self._calls)

    async def _answer(self, request: Request) -> None:
        recording.gathered.set(lines := list[bytes]())
        task, loop = asyncio.current_task(), asyncio.get_running_loop()
        assert task is not None
        timer = loop.call_later(self._timeout, task.cancel) if self._timeout else None
        try:
            buffer, rejects = await self._call(decode(pickle.loads(request.rows)))
        except BaseException as error:
            is_late = timer is not None and loop.time() >= timer.when() and isinstance(error, asyncio.CancelledError)
            self.has_lost_threads |= is_late
            failure = timed_out(self._timeout or 0) if is_late else failure_of(error)
            self._answerer.answer(failure, None, request.number)
        else:
            self._answerer.answer(self._answerer.returned(rejects, b"".join(lines)), buffer, request.number)
        finally:
            if timer:
                timer.cancel()

    async def _call(self, rows: list[Any]) -> _Copied:
        given = len(rows)
        try:
            if self._is_async:
                return _copied(await self._function(rows), given)
            loop, context = asyncio.get_running_loop(), contextvars.copy_context()
            done: Any = await loop.run_in_executor(self._threads, context.run, self._call_on_a_thread, rows)
            return _copied(await done, given) if inspect.isawaitable(done) else done
        except Reject as reject:
            if given == 1:
                return _copied(reject, given)
            raise

    def _call_on_a_thread(self, rows: list[Any]) -> object:
        """Its rows are copied here, before this thread can use its buffers again."""
        given = len(rows)
        try:
            returned = self._function(rows)
        except StopIteration as error:  # which a future refuses to carry
            raise RuntimeError("the function raised StopIteration") from error
        return returned if inspect.isawaitable(returned) else _copied(returned, given)


def _copied(returned: Any, given: int) -> _Copied:
    buffer = io.BytesIO()
    return buffer, copy_rows(returned, given, buffer)


def _load(start: Start, loop: asyncio.AbstractEventLoop) -> loading.Function:
    body = start.body
    if body.chat:
        from ...chat.client import connect

        return loop.run_until_complete(connect(body.chat, start.params))
    found = loading.find(start.folder, body.call)

    async def build_on_the_loop() -> loading.Function:  # as a session of aiohttp's must be
        return loading.build(found, body.call)

    return loop.run_until_complete(build_on_the_loop()) if _is_async(found) else loading.build(found, body.call)


def serve(start: Start, requests: BinaryIO, answerer: Answerer) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # each call may have a connection
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    try:
        function = _load(start, loop)
    except BaseException as error:
        answerer.answer(failure_of(error))
        return
    answerer.answer(Loaded(answerer.take_metrics()))
    caller = _Caller(function, start.body.timeout, answerer)
    loop.run_until_complete(caller.serve(requests))
    if caller.has_lost_threads or start.body.chat:  # nothing is worth waiting for
        flush_output()
        os._exit(0)
