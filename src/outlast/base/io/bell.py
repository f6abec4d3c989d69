"""Wakes a process on this host that would otherwise find its mail only at its next poll.

A ring carries nothing and may be lost. So no one relies on it, and processes on other hosts do without.
"""

from __future__ import annotations

import contextlib
import functools
import os
import select
import socket

# An agent's bell goes by its name. The follower is a command that waits for the run to end.
COORDINATOR, PROGRAM, FOLLOWER = "coordinator", "program", "follower"


def ring(run_id: str, whose: str) -> None:
    with contextlib.suppress(OSError):
        _ringer().sendto(b"!", _address(run_id, whose))


class Bell:
    """Its `fileno` is readable once it has rung. It stays silent if another process has its name."""

    def __init__(self, run_id: str, whose: str) -> None:
        self._socket = _new_socket()
        self.fileno, self.close = self._socket.fileno, self._socket.close
        with contextlib.suppress(OSError):
            self._socket.bind(_address(run_id, whose))

    def wait(self, seconds: float) -> None:
        """Sleep that long, or until it rings."""
        poller = select.poll()  # `select` fails in a program that has over a thousand files open
        poller.register(self._socket, select.POLLIN)
        if poller.poll(seconds * 1000):
            self.silence()

    def silence(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                self._socket.recv(1)


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)


_ringer = functools.cache(_new_socket)


def _address(run_id: str, whose: str) -> str:
    """In Linux's abstract namespace, so it leaves no file."""
    return f"\0outlast-{os.getuid()}-{run_id}-{whose}"
