"""Side commands, such as health checks, run under a deadline without holding up the agent's loop.

A routine is a generator that yields a Call and is sent its Answer.
"""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Generator
from typing import NamedTuple

from ..base.clock import Clock
from ..base.process.ownership import Child, Children
from .node.scratch import Scratch
from .node.shell import through_bash

_OUTPUT_BYTES = 1 << 18
NOT_STARTED = 127  # as a shell would exit


class Call(NamedTuple):
    """A command, and the seconds that it may take."""

    argv: list[str]
    timeout: float
    env: dict[str, str] | None = None  # more variables


class Answer(NamedTuple):
    """How a call ended, and the last of what it printed."""

    code: int | None  # None if it ran past its timeout
    output: str


Routine = Generator[Call, Answer, None]


class _StartedCall(NamedTuple):
    """A call whose process has been started."""

    routine: Routine
    output: int  # the descriptor of a file that has no name
    deadline: float


class Helpers:
    """Runs routines. Every call gets exactly one answer, even if its process never dies."""

    def __init__(self, children: Children, scratch: Scratch, env: dict[str, str], clock: Clock) -> None:
        self._scratch, self._clock = scratch, clock
        self._children = children
        self._env = env
        self.running: dict[Child, _StartedCall] = {}

    def start(self, routine: Routine) -> None:
        with contextlib.suppress(StopIteration):
            self._spawn(routine, next(routine))

    def exited(self, child: Child, code: int | None) -> None:
        routine, fd, _ = self.running.pop(child)
        child.signal_group(signal.SIGKILL)
        size = os.fstat(fd).st_size
        output = os.pread(fd, _OUTPUT_BYTES, max(0, size - _OUTPUT_BYTES)).decode(errors="replace")
        os.close(fd)
        self._resume(routine, Answer(code, output))

    def enforce_deadlines(self, now: float) -> None:
        # Not waited for: on a sick GPU it may never die.
        for child in [child for child, call in self.running.items() if now > call.deadline]:
            self.exited(child, None)

    def make_up_for_pause(self, seconds: float) -> None:
        self.running = {child: call._replace(deadline=call.deadline + seconds) for child, call in self.running.items()}

    def _resume(self, routine: Routine, answer: Answer) -> None:
        with contextlib.suppress(StopIteration):
            self._spawn(routine, routine.send(answer))

    def _spawn(self, routine: Routine, call: Call) -> None:
        fd = None
        try:
            path = os.path.join(self._scratch.folder(), "helper")
            fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
            os.unlink(path)
            child = self._children.spawn(through_bash(call.argv), self._env | (call.env or {}), fd)
        except OSError as error:
            if fd is not None:
                os.close(fd)
            self._resume(routine, Answer(NOT_STARTED, f"{call.argv[0]}: {error.strerror}"))
        else:
            self.running[child] = _StartedCall(routine, fd, self._clock.monotonic() + call.timeout)
