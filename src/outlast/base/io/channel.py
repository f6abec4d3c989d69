"""Messages both ways over a pair of pipes, such as those of `ssh`, and noticing that the other end has gone silent.

A message is a line of JSON and then `size` bytes. An empty line is a sign of life.
"""

from __future__ import annotations

import contextlib
import json
import os
import queue
import select
import threading
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from .records import Json

GREETING = b"\noutlast-channel-1\n"  # whatever comes before it is a login script's chatter
PING_EVERY = 5.0
_TICK = 1.0
_READ_BYTES = 1 << 18
_MOST_UNREAD = 64  # messages. Past that, the sender has to wait


class _Encodable(Protocol):
    def to_json(self) -> Json: ...


M = TypeVar("M", bound=_Encodable)


class ChannelClosedError(Exception):
    """The other end has gone, or has been silent for too long."""


class Channel(Generic[M]):
    """Any thread may send. One thread receives."""

    def __init__(self, read_fd: int, write_fd: int, decode: Callable[[Json], M], patience: float) -> None:
        self._read_fd, self._write_fd, self._decode = read_fd, write_fd, decode
        self._unread: queue.Queue[tuple[M, bytes] | None] = queue.Queue(_MOST_UNREAD)
        self._sending, self._closed = threading.Lock(), threading.Event()
        self.patience = patience  # seconds of silence after which the other end counts as gone
        self.fell_silent = False
        self.greeted = threading.Event()
        os.set_blocking(write_fd, False)

    def listen(
        self, intercept: Callable[[M, bytes], bool] = lambda *_: False, on_close: Callable[[], None] = lambda: None
    ) -> None:
        """Both are called on a thread of its own. A message for which `intercept` is true is not received."""
        threading.Thread(target=self._listen, args=(intercept, on_close), daemon=True).start()

    def start_pinging(self) -> None:
        threading.Thread(target=self._ping, daemon=True).start()

    def send(self, message: M, payload: bytes = b"") -> None:
        self.write(json.dumps({**message.to_json(), "size": len(payload)}).encode() + b"\n" + payload)

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        with self._sending:
            while rest:
                if self._closed.is_set():
                    raise ChannelClosedError
                try:
                    rest = rest[os.write(self._write_fd, rest) :]
                except BlockingIOError:
                    select.select([], [self._write_fd], [], _TICK)
                except OSError:
                    raise ChannelClosedError from None

    def receive(self, timeout: float | None = None) -> tuple[M, bytes]:
        """What arrived before the channel closed is still received. Raises TimeoutError."""
        try:
            arrived = self._unread.get(timeout=timeout)
        except queue.Empty:
            raise TimeoutError from None
        if arrived is None:
            self._unread.put(None)
            raise ChannelClosedError
        return arrived

    def stop_sending(self) -> None:
        """After this, the pipe may be closed."""
        self._closed.set()
        with self._sending:
            pass

    def _ping(self) -> None:
        with contextlib.suppress(ChannelClosedError):
            while not self._closed.wait(PING_EVERY):
                self.write(b"\n")

    def _listen(self, intercept: Callable[[M, bytes], bool], on_close: Callable[[], None]) -> None:
        buffer = bytearray()
        try:
            while not self.greeted.is_set():
                buffer += self._read()
                if GREETING in buffer:
                    del buffer[: buffer.index(GREETING) + len(GREETING)]
                    self.greeted.set()
            while True:
                message, payload = self._take(buffer)
                if not intercept(message, payload):
                    self._unread.put((message, payload))
        except (ChannelClosedError, OSError, ValueError):
            self._closed.set()
            os.close(self._read_fd)
            on_close()
            self._unread.put(None)

    def _take(self, buffer: bytearray) -> tuple[M, bytes]:
        while (end := buffer.find(b"\n")) <= 0:
            if end == 0:
                del buffer[0]
            else:
                buffer += self._read()
        header = json.loads(buffer[:end])
        stop = end + 1 + header["size"]
        while len(buffer) < stop:
            buffer += self._read()
        payload = bytes(buffer[end + 1 : stop])
        del buffer[:stop]
        return self._decode(header), payload

    def _read(self) -> bytes:
        """Silence is counted in ticks, so time in which this process was suspended does not count."""
        silence = 0.0
        while not select.select([self._read_fd], [], [], _TICK)[0]:
            silence += _TICK
            if silence > self.patience:
                self.fell_silent = True
                raise ChannelClosedError
        if not (data := os.read(self._read_fd, _READ_BYTES)):
            raise ChannelClosedError
        return data
