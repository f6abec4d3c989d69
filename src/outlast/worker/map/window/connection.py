"""The pipes to the function's process, with many calls under way at once."""

from __future__ import annotations

import asyncio
import contextlib
import os

from ..failures import Failed
from ..function import LOOK_EVERY_MS, Function, Host
from ..host.exchange import LENGTH_BYTES, Request, Returned, framed, length_in

_READ_BYTES = 1 << 18


class Connection:
    """To one loading of the function. When that dies, every call that is under way gets a deadly failure."""

    def __init__(self, function: Function, host: Host) -> None:
        self._function, self._loop = function, asyncio.get_running_loop()
        self._requests, self._answers = host.requests.fileno(), host.answers.fileno()
        self._unsent, self._received = bytearray(), bytearray()
        self._waiting: dict[int, asyncio.Future[Returned | Failed]] = {}
        self.is_open = True
        os.set_blocking(self._requests, False)
        self._loop.add_reader(self._answers, self._receive)
        self._watch()

    def call(self, number: int, rows: bytes) -> asyncio.Future[Returned | Failed]:
        if not self._unsent:  # the others of this turn of the loop go with it
            self._loop.call_soon(self._send)
        self._unsent += framed(Request(rows, self._function.take_variables(), number=number))
        answer = self._waiting[number] = self._loop.create_future()
        return answer

    def close(self, failure: Failed | None = None) -> None:
        """And end the process."""
        if self.is_open:
            self.is_open = False
            self._loop.remove_reader(self._answers)
            self._loop.remove_writer(self._requests)
            death = self._function.after_its_death()
            while self._waiting:
                self._waiting.popitem()[1].set_result(failure or death)

    def _send(self) -> None:
        if not self.is_open:
            return
        with contextlib.suppress(BlockingIOError, BrokenPipeError):
            del self._unsent[: os.write(self._requests, self._unsent)]
        if self._unsent:
            self._loop.add_writer(self._requests, self._send)
        else:
            self._loop.remove_writer(self._requests)

    def _receive(self) -> None:
        if not (data := os.read(self._answers, _READ_BYTES)):
            self.close()
        self._received += data
        while self.is_open and (parts := self._take_parts()):
            number, answer = self._function.take_answer(*parts)
            if isinstance(answer, Failed) and answer.is_deadly:
                self.close(answer)
            else:
                self._waiting.pop(number).set_result(answer)

    def _take_parts(self) -> tuple[bytes, bytes] | None:
        """Of one answer, if all of it has come."""
        received = self._received
        head_end = LENGTH_BYTES + length_in(received[:LENGTH_BYTES])
        rows_start = head_end + LENGTH_BYTES
        if len(received) < rows_start or len(received) < (end := rows_start + length_in(received[head_end:rows_start])):
            return None
        parts = bytes(received[LENGTH_BYTES:head_end]), bytes(received[rows_start:end])
        del received[:end]
        return parts

    def _watch(self) -> None:
        """What the process has forked may keep its pipe open."""
        if self.is_open and self._function.is_loaded():
            self._loop.call_later(LOOK_EVERY_MS / 1000, self._watch)
        else:
            self.close()
