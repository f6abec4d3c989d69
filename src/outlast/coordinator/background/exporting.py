"""Writing each accepted shard to its stage's `output`, in the background."""

from __future__ import annotations

import functools
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from ...backends.gateway import Context
from ...base.errors import OutlastError
from ...base.io.retry import patiently
from ...base.text import plural, some_of
from ...core import events
from ...core.events import Event
from ...core.state.records import FAILED, SUCCEEDED, StageState
from ...core.state.run import RunState
from ...formats.text.textfile import shown
from ...protocol import facts
from ...protocol.plan import ShardSet
from ...shards import exports
from ...shards.merge.stage import FinishedShard
from ..pacing import Throttle

FILES_AT_ONCE = 4
LOOK_EVERY, LOOKING_SHARE = 0.2, 0.02


class _Export(NamedTuple):
    """One that is under way."""

    task: int
    attempt: int
    result: Future[exports.Exported]
    abandoned: threading.Event


class _Tidying(NamedTuple):
    """The removal of the files of shards that there no longer are."""

    shard_sets: list[ShardSet]  # that it is of
    surplus: list[str]
    others: Future[list[str]]


class Exporter:
    """A file's name is journalled before it is written, so that no coordinator loses track of one."""

    def __init__(
        self,
        context: Context,
        state: RunState,
        handle: Callable[[Event], None],
        secure: Callable[[], None],
        check_lease: Callable[[], None],
    ) -> None:
        self._folder, self._workers, self._state = context.folder, context.workers, state
        self._handle, self._secure, self._check_lease = handle, secure, check_lease
        self._looking = Throttle(context.clock, LOOK_EVERY, LOOKING_SHARE)
        self._due: deque[int] = deque()
        self._under_way: dict[str, _Export] = {}  # by target, so that an older file never overtakes a newer
        self._tidying: dict[StageState, _Tidying] = {}
        self._tidied: dict[StageState, list[ShardSet]] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._due or self._under_way or self._tidying)

    def step(self, is_urgent: bool) -> None:
        for target, export in list(self._under_way.items()):
            if not self._is_due(export.task) or self._identity(export.task) != (target, export.attempt):
                export.abandoned.set()
            if export.result.done():
                self._finish(target, self._under_way.pop(target))
        if is_urgent:
            self._look()
        else:
            self._looking.run(self._look)
        while self._due and len(self._under_way) < FILES_AT_ONCE:
            if self._is_due(task := self._due.popleft()) and self._identity(task)[0] not in self._under_way:
                self._start(task)

    def has_finished(self, stage: StageState) -> bool:
        """For a stage whose shards have all ended. Call it until it has."""
        if not stage.has_exports:
            return True
        if any(map(self._is_due, stage.members)):
            return False
        if self._tidied.get(stage) is not stage.shard_sets:
            self._tidy(stage)
        return self._tidied.get(stage) is stage.shard_sets

    def abandon(self) -> bool:
        """Whether all have stopped, and so have removed their drafts."""
        for export in self._under_way.values():
            export.abandoned.set()
        return all(export.result.done() for export in self._under_way.values())

    def _identity(self, task: int) -> tuple[str, int]:
        return self._state.details_of(task).get("export", ""), self._state.attempts[task]

    def _is_due(self, task: int) -> bool:
        state, stage, (target, attempt) = self._state, self._state.stage_of[task], self._identity(task)
        is_accepted = state.status[task] == SUCCEEDED and state.membership[task] and task not in state.unpublished
        is_written = target in stage.exports and stage.exports[target][1:] == (task, attempt)
        return bool(target and is_accepted and stage.listed and not stage.error and not is_written)

    def _look(self) -> None:
        for stage, tidying in list(self._tidying.items()):
            if tidying.others.done():
                self._finish_tidying(stage, self._tidying.pop(stage))
        for stage in filter(_has_ended_with_allowed_failures, self._state.stages.values()):
            self.has_finished(stage)
        if self._due:
            return
        state, has_named = self._state, False
        for stage in (stage for stage in state.stages.values() if stage.has_exports):
            due = [
                task for task in filter(self._is_due, stage.members) if self._identity(task)[0] not in self._under_way
            ]
            patterns = {
                state.details[task]["export"]: stage.shard_sets[state.details[task]["set"]]["output"] for task in due
            }
            if new := {target: pattern for target, pattern in patterns.items() if target not in stage.exports}:
                self._handle(events.Record(facts.ExportsNamed(stage.spec.name, new)))
                has_named = True
            self._due += due
        if has_named:
            self._secure()

    def _start(self, task: int) -> None:
        state, abandoned = self._state, threading.Event()
        target, attempt = self._identity(task)
        if target not in state.stage_of[task].exports:  # after an edit. The next look names it
            return

        def check_wanted() -> None:
            self._check_lease()
            if abandoned.is_set():
                raise OutlastError("it is no longer wanted")

        shard = FinishedShard(state.ids[task], state.details[task], state.output_bytes.get(task, 0), attempt)
        work = functools.partial(
            exports.export, self._folder, shard, state.stage_of[task].merge_versions.get(target, ""), check_wanted
        )
        result = self._workers.start(
            functools.partial(patiently, work, state.plan.site.outage, if_full=0, abandoned=abandoned)
        )
        self._tidied.pop(state.stage_of[task], None)
        self._under_way[target] = _Export(task, attempt, result, abandoned)

    def _finish(self, target: str, export: _Export) -> None:
        stage = self._state.stage_of[export.task]
        try:
            version, kept = export.result.result()
        except (OutlastError, OSError) as error:
            if not export.abandoned.is_set():
                self._fail(stage, error)
            return
        if self._state.is_current(stage):
            notes = [f"The changed {shown(target)} is kept as {shown(kept)}."] if kept else []
            fact = facts.ShardExported(stage.spec.name, target, export.task, export.attempt, version)
            self._handle(events.Record(fact, notes))

    def _tidy(self, stage: StageState) -> None:
        if stage in self._tidying or any(self._state.stage_of[each.task] is stage for each in self._under_way.values()):
            return
        patterns = [each["output"] for each in stage.shard_sets]
        done = (task for task in stage.members if self._state.status[task] == SUCCEEDED)
        current, known = {self._identity(task)[0] for task in done}, set(patterns)
        surplus = {
            target: stage.merge_versions.get(target, "")
            for target, each in stage.exports.items()
            if each.pattern in known and target not in current
        }
        former = [target for target, each in stage.exports.items() if each.pattern not in known]
        work = functools.partial(exports.tidy, patterns, current, surplus, former)
        self._secure()
        others = self._workers.start(functools.partial(patiently, work, self._state.plan.site.outage))
        self._tidying[stage] = _Tidying(stage.shard_sets, list(surplus), others)

    def _finish_tidying(self, stage: StageState, tidying: _Tidying) -> None:
        try:
            others = tidying.others.result()
        except (OutlastError, OSError) as error:
            self._fail(stage, error)
            return
        self._tidied[stage], name = tidying.shard_sets, stage.spec.name
        text = (
            f"{name}: its `output` matches {plural(len(others), 'file')} that none of its shards has written "
            f"({some_of(list(map(shown, others)))}). Remove what does not belong with the others."
        )
        if self._state.is_current(stage):
            self._handle(events.Record(facts.ExportsRemoved(name, tidying.surplus), [text] if others else []))

    def _fail(self, stage: StageState, error: Exception) -> None:
        if self._state.is_current(stage) and not stage.error:
            self._handle(
                events.Record(facts.StageFailed(stage.spec.name, f"{stage.spec.name}: {error}", bad_input=False))
            )


def _has_ended_with_allowed_failures(stage: StageState) -> bool:
    """It is never merged, and yet the run may succeed. So no file of an earlier run must be left among its own."""
    if not (stage.spec.allow_failure and stage.has_exports and stage.listed and stage.counts[FAILED]) or stage.error:
        return False
    return stage.counts[FAILED] + stage.counts[SUCCEEDED] == sum(each["count"] for each in stage.shard_sets)
