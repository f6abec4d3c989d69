"""The agent's one policy for its folder: what cannot be written now is kept in memory, and written later."""

from __future__ import annotations

import contextlib
import errno
import math
import os
from collections.abc import Callable

from ..base.clock import Clock
from ..base.io.retry import RETRY_EVERY
from ..base.io.spool import Spool
from ..rundir.location import SURE_FOR
from ..rundir.paths import AgentFolder

MOST_BYTES = 64 << 20  # beyond this the tasks' output is not read, so that they wait as they would for the disk itself

Step = Callable[[Spool], None]


class Backlog:
    """Writes spools, and keeps those that fail for another try.

    It never raises, except from `check`. Trouble shows in `error` until everything has been written.
    """

    def __init__(self, folder: AgentFolder, is_gone: Callable[[], bool], clock: Clock) -> None:
        self.folder = folder
        self._is_gone, self._clock = is_gone, clock
        self._steps: dict[Spool, Step] = {}
        self._next_try = self._next_poll = 0.0
        self.error: OSError | None = None
        self.failing_since = self.failed_at = -math.inf
        self.is_hopeless = False  # the run's folder was moved or deleted

    @property
    def is_full(self) -> bool:
        return self.error is not None and sum(spool.backlog for spool in self._steps) > MOST_BYTES

    def failing_for(self, now: float) -> float:
        return now - self.failing_since if self.error else 0

    def write(self, spool: Spool, step: Step = Spool.flush, is_urgent: bool = False) -> None:
        """While the folder fails, only an urgent step is tried at once."""
        if self.is_hopeless:
            spool.discard()
        elif self.error and not is_urgent:
            self._keep(spool, step)
        else:
            self._try(spool, step)

    def check(self) -> None:
        """Raises OSError unless the folder is there. On a mount that has dropped out, any file only seems missing."""
        try:
            os.stat(self.folder.outbox)
        except FileNotFoundError:
            raise OSError(errno.ESTALE, "the run's folder is not there") from None

    def is_run_gone(self, now: float) -> bool:
        """Whether the run has been deleted, so that what is read at its paths may be a new run's."""
        if now >= self._next_poll and not self.is_hopeless:
            self._next_poll = now + SURE_FOR
            with contextlib.suppress(OSError):
                self.is_hopeless = self._is_gone()
        return self.is_hopeless

    def note_error(self, error: OSError) -> None:
        self.failed_at = self._clock.monotonic()
        if self.error is None:
            self.failing_since, self._next_try = self.failed_at, self.failed_at + RETRY_EVERY
        self.error = error

    def retry(self, now: float) -> None:
        if self.error is None or now < self._next_try:
            return
        self._next_try = now + RETRY_EVERY
        try:
            self.is_hopeless = self._is_gone()
            self.check()
        except OSError as error:
            self.note_error(error)
            return
        steps, self._steps = self._steps, {}
        for spool, step in steps.items():
            self.write(spool, step, is_urgent=True)
        if not self._steps and not self.is_hopeless:
            self.error = None

    def _try(self, spool: Spool, step: Step) -> None:
        try:
            step(spool)
        except OSError as error:
            if error.errno == errno.EFBIG and spool.path != self.folder.outbox:  # a log has met `ulimit -f`
                spool.discard()
            else:
                self.note_error(error)
                self._keep(spool, step)

    def _keep(self, spool: Spool, step: Step) -> None:
        if step is not Spool.flush or spool not in self._steps:  # the other steps flush too
            self._steps[spool] = step
