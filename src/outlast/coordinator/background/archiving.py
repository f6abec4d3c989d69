"""When the run's snapshot is brought up to date. `store.archive` does it, in a process of its own."""

from __future__ import annotations

import contextlib
import subprocess
import sys

from ...base.clock import Clock
from ...protocol.programs import python_command
from ...rundir.folder import RunFolder
from ...store.journal import MUCH_FOR_A_SNAPSHOT, WORTH_A_SNAPSHOT, Writer

# Each snapshot is written whole. So the next is written at once only when the journal has grown by an eighth. Less
# growth waits for a pause, which is long enough to keep the writing to a small share of the time.
PART_OF_THE_JOURNAL = 8
LEAST_PAUSE, SHARE_OF_TIME = 30.0, 0.02
LONGEST_WAIT = 60.0  # for the last one


class Archiver:
    """Nothing depends on it: if a snapshot fails, there is more of the journal to read."""

    def __init__(self, folder: RunFolder, writer: Writer, clock: Clock) -> None:
        self._folder, self._writer, self._clock = folder, writer, clock
        self._process: subprocess.Popen[bytes] | None = None
        self._covered = 0  # of the writer's length
        self._began, self._due = 0.0, clock.monotonic() + LEAST_PAUSE
        self._last_call: float | None = None

    def step(self) -> None:
        is_due = self._clock.monotonic() >= self._due
        much = max(MUCH_FOR_A_SNAPSHOT, self._covered // PART_OF_THE_JOURNAL)
        if self._is_idle() and self._is_behind_by(WORTH_A_SNAPSHOT if is_due else much):
            self._start()

    def finish(self, is_awaited: bool) -> bool:
        """Whether it is over. `is_awaited` by a program, which cares more for a quick end than for a later `why`."""
        now = self._clock.monotonic()
        self._last_call = self._last_call or now + LONGEST_WAIT
        if now > self._last_call:
            self.abandon()
        elif self._is_idle() and self._is_behind_by(MUCH_FOR_A_SNAPSHOT if is_awaited else WORTH_A_SNAPSHOT):
            self._start()
        return self._process is None

    def abandon(self) -> None:
        if self._process:
            self._process.kill()
            self._process = None

    def _is_behind_by(self, least: int) -> bool:
        return self._writer.length - self._covered >= least

    def _is_idle(self) -> bool:
        if self._process and self._process.poll() is not None:
            now = self._clock.monotonic()
            self._process, self._due = None, now + max(LEAST_PAUSE, (now - self._began) / SHARE_OF_TIME)
        return self._process is None

    def _start(self) -> None:
        self._covered, self._began = self._writer.length, self._clock.monotonic()
        argv = [*python_command(sys.executable, "outlast.store.archive"), self._folder.path]
        with contextlib.suppress(OSError):
            self._process = subprocess.Popen(argv, stdin=subprocess.DEVNULL)
