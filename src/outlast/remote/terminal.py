"""The laptop's standard streams, as a command on a login node uses them."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import termios
import threading
import tty
from collections.abc import Callable, Iterator

from ..base.io.channel import ChannelClosedError
from ..protocol import remote

_READ_BYTES = 1 << 16
_SHOW_THE_CURSOR = b"\x1b[?25h\n"

Send = Callable[[remote.Message, bytes], None]


class Streams:
    """They outlive a connection. `captured`, if given, takes the place of standard output."""

    def __init__(self, is_interactive: bool = False, captured: bytearray | None = None) -> None:
        self._captured, self.has_printed = captured, False
        ttys = [fd for fd in (0, 1, 2) if os.isatty(fd) and captured is None]
        self.terminal = remote.Terminal(ttys, sys.stdout.encoding or "utf-8", is_interactive)
        self._piped: list[bytes] = []  # what has been read from a pipe, which cannot be read again
        self._given = 0  # how much of that this connection has had

    def write(self, fd: int, data: bytes) -> None:
        """Raises OSError."""
        self.has_printed |= fd == 1 and fd not in self.terminal.ttys
        if fd == 1 and self._captured is not None:
            self._captured += data
            return
        stream = sys.stdout if fd == 1 else sys.stderr
        if hasattr(stream, "buffer"):
            stream.buffer.write(data)
        else:  # as in a notebook
            stream.write(data.decode(errors="replace"))
        stream.flush()

    def read(self) -> bytes:
        if 0 in self.terminal.ttys:
            return os.read(0, _READ_BYTES)
        if self._given == len(self._piped):
            self._piped.append(os.read(0, _READ_BYTES))
        self._given += 1
        return self._piped[self._given - 1]

    def after_a_loss(self) -> None:
        """The command may have been in the middle of its live display, and may read its input again."""
        self._given = 0
        if sys.stderr.isatty():
            self.write(2, _SHOW_THE_CURSOR)

    @contextlib.contextmanager
    def attached(self, send: Send) -> Iterator[None]:
        """Passes on the terminal's size, and for an interactive command all input."""
        with contextlib.ExitStack() as stack:
            if self.terminal.ttys:
                self._send_size(send)
                # On a thread, since the signal may come in the middle of another message.
                earlier = signal.signal(signal.SIGWINCH, lambda *_: _on_a_thread(lambda: self._send_size(send)))
                stack.callback(signal.signal, signal.SIGWINCH, earlier)
            if self.terminal.is_interactive:
                if 0 in self.terminal.ttys:
                    stack.callback(termios.tcsetattr, 0, termios.TCSADRAIN, termios.tcgetattr(0))
                    tty.setraw(0, termios.TCSADRAIN)
                _on_a_thread(lambda: _pass_input_on(send))
            yield

    def _send_size(self, send: Send) -> None:
        size = os.get_terminal_size(self.terminal.ttys[0])
        send(remote.Resize(size.columns, size.lines), b"")


def _pass_input_on(send: Send) -> None:
    while data := os.read(0, _READ_BYTES):
        send(remote.Input(), data)
    send(remote.Input(), b"")


def _on_a_thread(work: Callable[[], None]) -> None:
    def quietly() -> None:
        with contextlib.suppress(ChannelClosedError, OSError):
            work()

    threading.Thread(target=quietly, daemon=True).start()
