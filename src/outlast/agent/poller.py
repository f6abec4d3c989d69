"""The one place where the agent waits: for output, for a signal, or for one of its threads."""

from __future__ import annotations

import contextlib
import os
import select
import signal
from collections.abc import Callable

Reader = Callable[[float], None]  # it is told the time

_CHILD_ENDED = bytes([signal.SIGCHLD])


class Poller:
    """Watches descriptors, each with the function that reads it."""

    def __init__(self) -> None:
        self._poll = select.poll()
        self._readers: dict[int, Reader] = {}
        self._paused: dict[int, Callable[[], bool]] = {}
        # Python writes the number of each signal to this pipe, and threads write 0.
        self._wake, self._alarm = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.watch(self._wake, self._read_alarms)

    def wake_on_signals(self) -> None:
        signal.set_wakeup_fd(self._alarm, warn_on_full_buffer=False)

    def wake(self) -> None:
        """End the present wait, or the next. Any thread may call it."""
        with contextlib.suppress(BlockingIOError):
            os.write(self._alarm, b"\0")

    def watch(self, fd: int, reader: Reader) -> None:
        self._readers[fd] = reader
        self._poll.register(fd, select.POLLIN)

    def pause(self, fd: int, for_as_long_as: Callable[[], bool]) -> None:
        """Leave it unread, so that its writer has to wait."""
        if fd in self._readers and fd not in self._paused:
            self._paused[fd] = for_as_long_as
            self._poll.unregister(fd)

    def close(self, fd: int) -> None:
        """Close a descriptor, whether or not it is being watched."""
        if self._readers.pop(fd, None) and not self._paused.pop(fd, None):
            self._poll.unregister(fd)
        os.close(fd)

    def wait(self, seconds: float) -> list[int]:
        """Returns the descriptors to pass to `read`."""
        for fd in [fd for fd, still_holds in self._paused.items() if not still_holds()]:
            del self._paused[fd]
            self._poll.register(fd, select.POLLIN)
        return [fd for fd, _ in self._poll.poll(max(0, seconds) * 1000)]

    def read(self, ready: list[int], now: float) -> None:
        # An earlier reader may close a descriptor, and open another that gets its number.
        for fd, reader in [(fd, self._readers[fd]) for fd in ready]:
            if self._readers.get(fd) is reader:
                reader(now)

    def wait_for_a_child(self, seconds: float) -> bool:
        """Whether a child has ended and nothing else has happened. Anything else is left for `wait` to find."""
        events = self._poll.poll(max(0, seconds) * 1000)
        if len(events) != 1 or events[0][0] != self._wake:
            return False
        if os.read(self._wake, 4096).strip(_CHILD_ENDED):
            self.wake()
            return False
        return True

    def _read_alarms(self, _now: float) -> None:
        os.read(self._wake, 4096)
