"""Standard streams for a command on a login node that behave as the laptop's do, and lead there."""

from __future__ import annotations

import contextlib
import fcntl
import io
import os
import select
import struct
import sys
import termios
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from ...base.io import records
from ...base.io.channel import Channel, ChannelClosedError
from ...protocol import remote

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_READ_BYTES = 1 << 16
_OUTPUT_FLAGS = 1  # among a terminal's attributes


class HostStreams:
    """Replaces this process's own. What is a terminal on the laptop is one here."""

    def __init__(self, channel: Channel[remote.Message], terminal: remote.Terminal) -> None:
        self._channel, self._lock = channel, threading.Lock()
        self._sources: dict[int, int] = {}  # what to read for each of the laptop's streams
        self._unread: set[int] = set()  # of the laptop's streams
        self._terminal: int | None = None
        screen = -1
        if terminal.ttys:
            self._terminal, screen = os.openpty()
        self._input: int | None = None
        for fd in (1, 2):
            self._redirect_output(fd, screen if fd in terminal.ttys else None)
        if self._terminal is not None:
            self._sources[max(terminal.ttys)] = self._terminal
            self._set_up(screen, is_raw=terminal.is_interactive and 0 in terminal.ttys)
        if terminal.is_interactive:
            self._redirect_input(screen if 0 in terminal.ttys else None)
        else:
            sys.stdin = io.TextIOWrapper(
                io.BufferedReader(_InputOnDemand(self._ask_for_input, 0 in terminal.ttys)), terminal.encoding
            )
        sys.stdout, sys.stderr = (
            open(fd, "w", 1 if fd in (2, *terminal.ttys) else -1, terminal.encoding, "backslashreplace", closefd=False)  # noqa: SIM115
            for fd in (1, 2)
        )
        threading.Thread(target=self._pump, daemon=True).start()

    def flush(self) -> None:
        """So that what is sent next arrives after all that has been printed."""
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError):
                stream.flush()
        while self._pass_on(timeout=0):
            pass

    def take(self, message: remote.Message, payload: bytes) -> bool:
        """Whether it was one for these streams."""
        if isinstance(message, remote.Resize) and self._terminal is not None:
            fcntl.ioctl(self._terminal, termios.TIOCSWINSZ, struct.pack("4H", message.lines, message.columns, 0, 0))
        elif isinstance(message, remote.OutputClosed):
            self._unread.add(message.fd)
        elif isinstance(message, remote.Input) and self._input is not None:
            with contextlib.suppress(OSError):
                records.write_all(self._input, payload)
            if not payload and self._input != self._terminal:
                os.close(self._input)
        else:
            return False
        return True

    def _ask_for_input(self) -> bytes:
        self.flush()  # the question
        self._channel.send(remote.InputWanted())
        return self._channel.receive()[1]

    def _redirect_output(self, fd: int, screen: int | None) -> None:
        if screen is None:
            self._sources[fd], sink = os.pipe()
            os.dup2(sink, fd)
            os.close(sink)
        else:
            os.dup2(screen, fd)

    def _redirect_input(self, screen: int | None) -> None:
        source, self._input = os.pipe() if screen is None else (screen, self._terminal)
        os.dup2(source, 0)

    @staticmethod
    def _set_up(screen: int, is_raw: bool) -> None:
        """`is_raw` says that the laptop's terminal leaves line ends and special keys to this one."""
        if is_raw:
            fcntl.ioctl(screen, termios.TIOCSCTTY, 0)
        else:
            attributes = termios.tcgetattr(screen)
            attributes[_OUTPUT_FLAGS] &= ~termios.OPOST
            termios.tcsetattr(screen, termios.TCSANOW, attributes)

    def _pump(self) -> None:
        while True:
            with contextlib.suppress(ChannelClosedError):  # `prepare` goes on, and must not block on its output
                self._pass_on(timeout=None)

    def _pass_on(self, timeout: float | None) -> bool:
        """Returns whether there was anything."""
        with contextlib.suppress(OSError):  # the other thread has just closed one
            select.select(list(self._sources.values()), [], [], timeout)
        with self._lock:
            ready = select.select(list(self._sources.values()), [], [], 0)[0]
            for fd, source in [each for each in self._sources.items() if each[1] in ready]:
                data = os.read(source, _READ_BYTES)
                if not data or fd in self._unread:  # the command then gets the error that it would get there
                    os.close(self._sources.pop(fd))
                else:
                    self._channel.send(remote.Output(fd), data)
        return bool(ready)


class _InputOnDemand(io.RawIOBase):
    """The laptop reads its input only when the command does, so that it takes nothing meant for another."""

    def __init__(self, ask: Callable[[], bytes], is_a_terminal: bool) -> None:
        self._ask, self._is_a_terminal, self._rest = ask, is_a_terminal, b""

    def readable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return self._is_a_terminal

    def readinto(self, buffer: WriteableBuffer) -> int:
        self._rest = self._rest or self._ask()
        view = memoryview(buffer)
        data, self._rest = self._rest[: len(view)], self._rest[len(view) :]
        view[: len(data)] = data
        return len(data)
