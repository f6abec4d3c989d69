"""Merging stages' shards, in the background."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from ...base.background import Workers
from ...base.errors import OutlastError
from ...base.io.retry import patiently
from ...base.text import some_of
from ...core import events
from ...core.engine import Engine
from ...core.events import Event
from ...core.state.records import StageState
from ...protocol import facts
from ...protocol.causes import EndKind
from ...protocol.facts import REMOVED
from ...protocol.plan import ShardSet
from ...rundir.folder import RunFolder
from ...shards.merge.merged_files import Altered, altered, version_of
from ...shards.merge.stage import Merged, finished_shards, merge_stage
from .exporting import Exporter

MOST_NAMED = 5  # of the targets that have changed


class _Merge(NamedTuple):
    """A merge that is under way."""

    result: Future[list[Merged]]
    abandoned: threading.Event
    shard_sets: list[ShardSet]  # that it is of


class _Moment(NamedTuple):
    """A check of the targets holds until one of these changes."""

    targets: dict[str, dict[str, str]]  # by stage, with their versions
    sequence: int
    is_final: bool


class _Look(NamedTuple):
    """A check of the targets that is under way, or done."""

    moment: _Moment
    found: Future[dict[str, _Finding]]


class _Finding(NamedTuple):
    """A stage's targets that are not as they were merged, and their versions now."""

    altered: list[Altered]
    versions: dict[str, str]


def _look_at(targets: dict[str, dict[str, str]]) -> dict[str, _Finding]:
    found = {name: altered(own) for name, own in targets.items()}
    return {
        name: _Finding(own, {each.target: REMOVED if each.is_gone else version_of(each.target) for each in own})
        for name, own in found.items()
        if own
    }


class Merger:
    """Merges a stage once all of its outputs are published, and nothing above it can still undo them."""

    def __init__(
        self, folder: RunFolder, engine: Engine, handle: Callable[[Event], None], workers: Workers, exporter: Exporter
    ) -> None:
        self._exporter = exporter
        self._folder, self._engine, self._state = folder, engine, engine.state
        self._handle, self._workers = handle, workers
        self._merges: dict[StageState, _Merge] = {}
        self._look: _Look | None = None
        self._merged_again: set[str] = set()  # the stages whose targets were found altered as the run was ending

    @property
    def is_busy(self) -> bool:
        return bool(self._merges)

    def step(self, stages: list[StageState]) -> None:
        for stage, merge in list(self._merges.items()):
            if not stage.merge_is_due or stage.shard_sets != merge.shard_sets:  # after an edit
                merge.abandoned.set()
            if merge.result.done():
                self._finish(stage, self._merges.pop(stage))
        if self._state.unpublished:
            return
        for stage in stages:
            is_due = stage not in self._merges and stage.merge_is_due and self._engine.dependencies.is_open(stage)
            if is_due and self._exporter.has_finished(stage):
                self._start(stage)

    def has_checked_targets(self, is_final: bool) -> bool:
        """Call it until it has: before anything runs, and before the run ends. It has altered ones merged again."""
        state = self._state
        targets = {
            name: {
                path: version for path, version in stage.written_targets.items() if not is_final or version != REMOVED
            }
            for name, stage in state.stages.items()
            if stage.merged
        }
        if not targets:
            return True
        moment = _Moment(targets, state.sequence, is_final)
        if self._look is None or self._look.moment != moment:
            work = functools.partial(patiently, functools.partial(_look_at, targets), state.plan.site.outage)
            self._look = _Look(moment, self._workers.start(work))
        if not self._look.found.done():
            return False
        try:
            found = self._look.found.result()
        except (OSError, OutlastError) as error:
            why = f"The merged files could not be checked ({error}). Run again to do that."
            self._handle(events.End(EndKind.STOPPED, why))
            return False
        is_due = [self._take_finding(state.stages[name], found.pop(name), is_final) for name in list(found)]
        return not (is_final and any(is_due))

    def _take_finding(self, stage: StageState, found: _Finding, is_final: bool) -> bool:
        """Whether it is to be merged again. A stage that needs it may well have sorted it, or packed it, in place."""
        name, verb = stage.spec.name, "merged" if stage.has_a_merge else "written"
        said = [each.describe(verb) for each in found.altered[:MOST_NAMED]]
        users, is_all_there = self._state.users_of_merge(stage), not any(each.is_gone for each in found.altered)
        if users and (is_final or is_all_there):  # one that has gone may still be needed
            notes = [f"{each}. It is kept as {some_of(users)} left it." for each in said]
            editors = list(users) if is_all_there else []
            self._handle(events.Record(facts.StageMerged(name, True, found.versions, editors), notes))
            return False
        if name in self._merged_again:
            why = f"{said[0]}, for the second time. Stop whatever else writes it, and run again."
            self._handle(events.Record(facts.StageFailed(name, why, bad_input=False)))
            return False
        self._merged_again.update([name] if is_final else [])
        self._handle(
            events.Record(
                facts.StageMerged(name, False, altered=list(found.versions)),
                [f"{each}, so it is {verb} again." for each in said],
            )
        )
        return True

    def abandon(self) -> bool:
        """Whether every merge has stopped, and so has removed its draft."""
        for merge in self._merges.values():
            merge.abandoned.set()
        return all(merge.result.done() for merge in self._merges.values())

    def _start(self, stage: StageState) -> None:
        abandoned = threading.Event()

        def check_wanted() -> None:
            if abandoned.is_set():
                raise OutlastError("the merge was cancelled")

        work = functools.partial(merge_stage, self._folder, stage, finished_shards(self._state, stage), check_wanted)
        # A merge that has filled the disk would only fill it again.
        outage = self._state.plan.site.outage
        result = self._workers.start(functools.partial(patiently, work, outage, if_full=0, abandoned=abandoned))
        self._merges[stage] = _Merge(result, abandoned, stage.shard_sets)

    def _finish(self, stage: StageState, merge: _Merge) -> None:
        is_wanted = not merge.abandoned.is_set()
        try:
            merged = merge.result.result()
        except (OutlastError, OSError) as error:
            if is_wanted:
                self._handle(events.Record(facts.StageFailed(stage.spec.name, str(error), bad_input=False)))
            return
        # Even one that is no longer wanted has written its targets, which must not be taken for somebody's work.
        if self._state.is_current(stage):
            versions, notes = {each.target: each.version for each in merged}, [each.note for each in merged]
            fact = facts.StageMerged(stage.spec.name, is_wanted, versions)
            self._handle(events.Record(fact, list(filter(None, notes))))
