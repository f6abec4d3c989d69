"""Before a run ends: were any of its files edited while it was live?"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ...backends.gateway import Context
from ...base.io.file_jobs import HUNG_AFTER, FileJob
from ...base.io.retry import patiently
from ...base.text import duration
from ...core import events
from ...core.events import Event
from ...core.reconcile.proposal import Proposal, Trigger
from ...core.state.run import RunState
from ...protocol.body import Calls
from ...protocol.causes import EndKind
from ...store.freshness import FileCheck, checks_for


class _Look(NamedTuple):
    """A check that is under way."""

    moment: tuple[int, int]  # it is of no more use once an attempt has ended, or an edit has come
    checks: list[FileCheck]
    job: FileJob[None] | None  # None if there is no file to read


class FinalCheck:
    """Has the results that such an edit left behind marked as stale. Nothing runs again until the user asks."""

    def __init__(self, context: Context, state: RunState, handle: Callable[[Event], None]) -> None:
        self._folder, self._workers, self._clock = context.folder, context.workers, context.clock
        self._state, self._handle = state, handle
        self._look: _Look | None = None

    def is_over(self) -> bool:
        """Call it whenever nothing is left to run."""
        state, plan = self._state, self._state.plan
        if not self._is_called_for():
            return True
        if self._look is None or self._look.moment != (state.sequence, state.edits):
            self._look = self._begin()
        if (job := self._look.job) and not job.is_done and self._blocked_for() <= plan.site.outage:
            return False
        try:
            if job and not job.is_done:
                raise TimeoutError(f"their filesystem did not answer for {duration(plan.site.outage)}")
            if job:
                job.result()
        except OSError as error:
            why = f"The results could not be compared with their files ({error}). Run again to do that."
            self._handle(events.End(EndKind.STOPPED, why))
            return False
        changed = [each for check in self._look.checks for each in check.changed()]
        self._handle(events.Reconcile(Proposal(plan, Trigger.END, changed=changed)))
        return True

    def waiting_for(self) -> list[str]:
        """For `status`."""
        if self._blocked_for() > HUNG_AFTER:
            return ["a filesystem to answer, so that the results can be compared with their files"]
        return []

    def _blocked_for(self) -> float:
        return self._look.job.blocked_for(self._clock.monotonic()) if self._look and self._look.job else 0

    def _is_called_for(self) -> bool:
        """A run in which nothing ran was checked when it began."""
        plan, stages = self._state.plan, self._state.stages.values()
        is_thrown_away = any(isinstance(each.body, Calls) and not each.body.is_kept for each in plan.stages[:1])
        return not (plan.drill or plan.is_ad_hoc or is_thrown_away) and any(stage.successes for stage in stages)

    def _begin(self) -> _Look:
        state = self._state
        # One with nothing that could be stale may have failed because its files hang.
        with_work = [each.spec for each in state.stages.values() if each.successes or state.tasks_with_work(each)]
        checks = checks_for(self._folder, state, with_work, is_final=True)
        checks = [check for check in checks if check.has_files_to_read]

        def look() -> None:
            for check in checks:
                check.look()

        job = FileJob(lambda _: patiently(look, state.plan.site.outage), self._clock.monotonic()) if checks else None
        if job:
            self._workers.start(job.run)
        return _Look((state.sequence, state.edits), checks, job)
