"""Watching a run through the faults of its folder."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

from ..backends.gateway import Say
from ..base.background import Workers
from ..base.errors import RunOutOfReachError
from ..base.io.retry import DEFAULT_OUTAGE, RETRY_EVERY
from ..base.text import duration
from ..rundir.folder import RunFolder
from ..rundir.location import Whereabouts
from .launch import LaunchError

T = TypeVar("T")

WORTH_TELLING = 3.0  # seconds of trouble
_SLOW_POLL = 1.0


class RunWatcher:
    """Repeats a look at a run until its folder answers. Raises RunOutOfReachError if it has gone, or never does."""

    def __init__(self, folder: RunFolder, say: Say, excuse: Callable[[], None]) -> None:
        self._folder, self._say, self._excuse = folder, say, excuse
        self._whereabouts = Whereabouts(folder.path, folder.id)
        self._workers = Workers()
        self._shown = folder.shown
        self._trouble_since: float | None = None
        self._has_told = False
        self.outage = DEFAULT_OUTAGE

    def look(self, work: Callable[[], T]) -> T:
        while True:
            try:
                result = self._await(self._workers.start(lambda: self._checked(work)))
            except OSError as error:
                self._note_trouble(str(error.strerror))
            except (LaunchError, ImportError) as error:  # as while a virtual environment is being replaced
                self._note_trouble(str(error))
            else:
                if self._has_told:
                    self._say(f"{self._shown} answers again.")
                self._trouble_since, self._has_told = None, False
                return result
            time.sleep(RETRY_EVERY)

    def _checked(self, work: Callable[[], T]) -> T:
        """A folder that is not there looks like one whose run has ended, so that is ruled out afterwards."""
        try:
            return work()
        finally:
            if self._whereabouts.is_gone():
                raise RunOutOfReachError(
                    f"{self._shown} was moved or deleted while its run was live. The run stops, and gives back its "
                    "nodes. If the folder was moved, run again with its new place to resume."
                )

    def _await(self, look: futures.Future[T]) -> T:
        """A look may be slow for other reasons. It hangs only if the smallest of looks does too."""
        probe: futures.Future[bool] | None = None
        while not futures.wait([look], _SLOW_POLL).done:
            if probe is None or probe.done():
                probe = self._workers.start(self._whereabouts.is_gone)
            else:
                self._note_trouble("it hangs")
        return look.result()

    def _note_trouble(self, why: str) -> None:
        """Tell the user once the trouble has lasted a moment, and give up once it has lasted for `outage`."""
        now = time.monotonic()
        self._trouble_since = self._trouble_since or now
        self._excuse()
        if now - self._trouble_since > self.outage:
            raise RunOutOfReachError(
                f"{self._shown} could not be used for {duration(self.outage)} ({why}), so the run gives back its "
                "nodes. Fix that, then run again to resume."
            )
        if now - self._trouble_since > WORTH_TELLING and not self._has_told:
            self._has_told = True
            self._say(f"Waiting up to {duration(self.outage)} for {self._shown} ({why}). Running tasks carry on.")
