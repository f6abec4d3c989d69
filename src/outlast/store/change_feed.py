"""A history that also says which tasks each read has touched, for a program that waits for many."""

from __future__ import annotations

import os
from typing import NamedTuple

from ..base.compact.spans import from_spans
from ..core.state.run import RunState
from ..protocol import facts
from ..protocol.facts import Fact
from ..rundir.folder import RunFolder
from .history import History
from .journal import Bookmark
from .snapshot import SnapshotFile
from .timeline import Timeline


class TaskChanges(NamedTuple):
    """What has happened since the last were taken."""

    has_started_over: bool  # so tasks may have other numbers now
    added: list[int]  # by the session
    changed: list[int] | None  # None if any may have


class ChangeFeed(History):
    """Any success that it shows is on disk."""

    def __init__(self, folder: RunFolder, session: str) -> None:
        self._session = session
        super().__init__(folder)

    def news(self) -> TaskChanges:
        self.refresh()
        if self._has_successes:  # the coordinator syncs only before it acts
            with open(self.folder.segment(self._reader.position.segment), "rb", buffering=0) as segment:
                os.fsync(segment)
        news = TaskChanges(self._has_started_over, self._added, None if self._is_all_changed else self._changed)
        self._clear(has_started_over=False)
        return news

    def _clear(self, has_started_over: bool) -> None:
        self._has_started_over, self._has_successes, self._is_all_changed = has_started_over, False, False
        self._added: list[int] = []
        self._changed: list[int] = []

    def _may_start_from(self, saved: SnapshotFile) -> bool:
        return saved.session != self._session  # or it would hide tasks that the session has added

    def _begin(self, state: RunState, timeline: Timeline, bookmark: Bookmark) -> None:
        self._clear(has_started_over=True)
        super()._begin(state, timeline, bookmark)

    def _settle(self) -> None:
        changes = self.dependencies.settle()
        self._changed += changes.tasks
        self._is_all_changed |= bool(changes.stages)

    def _apply(self, fact: Fact) -> None:
        super()._apply(fact)
        match fact:
            case facts.AttemptsSucceeded():
                self._has_successes = True
                self._changed += [success.task for success in fact.successes]
            case facts.AttemptsStarted():
                self._changed += [start.task for start in fact.starts]
            case facts.OutputsPublished():
                self._changed += fact.tasks
            case facts.StageListed() if fact.adds and self.state.plan.session == self._session:
                self._added += from_spans(fact.active)
