"""Before a run ends: were any of its files edited while it was live?"""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from ...base.background import Workers
from ...base.io.retry import patiently
from ...core import events
from ...core.events import Event
from ...core.reconcile.proposal import Proposal, Trigger
from ...core.state.run import RunState
from ...protocol.body import Calls
from ...protocol.causes import EndKind
from ...rundir.folder import RunFolder
from ...store.freshness import FileCheck, checks_for


class _Look(NamedTuple):
    """A check that is under way."""

    moment: tuple[int, int]  # it is of no more use once an attempt has ended, or an edit has come
    checks: list[FileCheck]
    done: Future[None] | None  # None if there is no file to read


class FinalCheck:
    """Has the results that such an edit left behind marked as stale. Nothing runs again until the user asks."""

    def __init__(self, folder: RunFolder, state: RunState, handle: Callable[[Event], None], workers: Workers) -> None:
        self._folder, self._state, self._handle, self._workers = folder, state, handle, workers
        self._look: _Look | None = None

    def is_over(self) -> bool:
        """Call it whenever nothing is left to run."""
        state, plan = self._state, self._state.plan
        if not self._is_called_for():
            return True
        if self._look is None or self._look.moment != (state.sequence, state.edits):
            self._look = self._begin()
        if self._look.done and not self._look.done.done():
            return False
        try:
            if self._look.done:
                self._look.done.result()
        except OSError as error:
            why = f"The results could not be compared with their files ({error}). Run again to do that."
            self._handle(events.End(EndKind.STOPPED, why))
            return False
        changed = [each for check in self._look.checks for each in check.changed()]
        self._handle(events.Reconcile(Proposal(plan, Trigger.END, changed=changed)))
        return True

    def _is_called_for(self) -> bool:
        """A run in which nothing ran was checked when it began."""
        plan, stages = self._state.plan, self._state.stages.values()
        is_thrown_away = any(isinstance(each.body, Calls) and not each.body.is_kept for each in plan.stages[:1])
        return not (plan.drill or plan.is_ad_hoc or is_thrown_away) and any(stage.successes for stage in stages)

    def _begin(self) -> _Look:
        state = self._state
        checks = checks_for(self._folder, state, state.plan.stages, is_final=True)
        checks = [check for check in checks if check.has_files_to_read]

        def look() -> None:
            for check in checks:
                check.look()

        done = self._workers.start(functools.partial(patiently, look, state.plan.site.outage)) if checks else None
        return _Look((state.sequence, state.edits), checks, done)
