"""The coordinator's one policy for its run folder: an error is waited out, as a hang would be."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import TypeVar

from ..backends.gateway import Context
from ..base.errors import is_disk_full
from ..base.io.retry import DEFAULT_OUTAGE, FULL_DISK_SECONDS, RETRY_EVERY, may_pass
from ..base.text import duration
from ..core.state.run import RunState
from ..rundir.lease import MAX_MESSAGE, Lease
from ..rundir.location import SURE_FOR, Whereabouts
from . import disk

T = TypeVar("T")

SHORT_TASK = 10.0  # a full disk is waited for like any other fault only if longer tasks would be lost
TRIES_WHILE_SOUND = 3  # after which an error is not the filesystem's
_NOWHERE = os.path.join(os.devnull, "deleted")  # a path on which every call fails


class FolderLostError(OSError):
    """The folder has gone, or has failed for too long. Its text is for the user."""


class Storage:
    """Nothing may be decided without the journal, so the coordinator stands still until the folder is back."""

    def __init__(self, context: Context, lease: Lease) -> None:
        self._folder, self._clock, self._workers, self._lease = context.folder, context.clock, context.workers, lease
        self._whereabouts = Whereabouts(self._folder.path, self._folder.id, self._clock)
        self._handle = os.open(self._folder.path, os.O_PATH)  # which follows the folder if it is moved
        self.state: RunState | None = None  # once the journal has been read
        self.is_lost = self.is_gone = False
        self._sure_until = 0.0

    @property
    def outage(self) -> float:
        return self.state.plan.site.outage if self.state else DEFAULT_OUTAGE

    def retry(self, work: Callable[[], T]) -> T:
        """Repeat the work until it succeeds. Raises FolderLostError once, and from then on waits no more."""
        began, tries = self._clock.monotonic(), 0
        while True:
            try:
                result = work()
            except FolderLostError:
                raise
            except OSError as error:
                if self.is_lost:
                    raise
                tries = 0 if self._is_failing() or may_pass(error) else tries + 1
                if tries > TRIES_WHILE_SOUND:
                    raise
                self._wait(error, self._clock.monotonic() - began)
            else:
                self._lease.content.message = ""
                return result

    def make_sure(self) -> None:
        """That the paths are still this run's, before anything that was read there is believed or is written there."""
        if self._clock.monotonic() >= self._sure_until:
            self.retry(self.check_whereabouts)
            self._sure_until = self._clock.monotonic() + SURE_FOR

    def check_whereabouts(self) -> None:
        if self.is_gone or not self._whereabouts.is_gone():
            return
        old, new = self._folder.path, os.readlink(f"/proc/self/fd/{self._handle}")
        is_moved = new != os.path.realpath(old) and os.path.exists(os.path.join(new, "run.json"))
        # Never the old path, where there may be another run by now.
        self._folder.point_at(new if is_moved else _NOWHERE)
        self._lease.point_at(self._folder.leases)
        self.is_lost = self.is_gone = True
        raise FolderLostError(f"The run's folder was moved from {old} while the run was live. Run again to resume.")

    def probe(self) -> None:
        self.make_sure()
        self.retry(lambda: disk.probe(self._folder))

    def _is_failing(self) -> bool:
        try:
            self.check_whereabouts()
            disk.probe(self._folder)
        except FolderLostError:
            raise
        except OSError:
            return True
        return False

    def _wait(self, error: OSError, waited: float) -> None:
        path, is_full = self._folder.path, is_disk_full(error)
        limit = self.outage if not is_full or self._has_much_to_lose() else min(self.outage, FULL_DISK_SECONDS)
        if waited > limit:
            self.is_lost = True
            disk.free_reserve(self._folder)
            remedy = "Free some space" if is_full else "Fix that"
            raise FolderLostError(
                f"{path} could not be written for {duration(limit)} ({error.strerror}). "
                f"{remedy}, then run again to resume."
            )
        waiting = f"its folder to be writable again ({error.strerror}), for up to {duration(limit)}"
        self._lease.content.message = f"{waiting}; running tasks carry on"[:MAX_MESSAGE]
        self._workers.wait(RETRY_EVERY)

    def _has_much_to_lose(self) -> bool:
        if self.state is None or self.state.ending:
            return False
        stages = {self.state.stage_of[task] for task in self.state.assigned}
        return any(not stage.successes or stage.longest_wall > SHORT_TASK for stage in stages)

    def leave_word(self, write: Callable[[], None], seconds: float) -> None:
        """Once the nodes are given back, stay a while for the chance to record why the run ended."""
        deadline = self._clock.monotonic() + seconds
        while True:
            with contextlib.suppress(OSError):
                self.check_whereabouts()
                write()
                return
            if self.is_gone or self._clock.monotonic() > deadline:
                return
            self._workers.wait(RETRY_EVERY)
