"""Listing stages' tasks. It reads users' files, and so is done in the background."""

from __future__ import annotations

import dataclasses
import functools
import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from ..base.background import Workers
from ..base.errors import OutlastError
from ..base.idlist import IdList
from ..base.patience import patiently
from ..core import events
from ..core.engine import Engine
from ..core.entities import StageState
from ..core.events import Event, Listed
from ..core.selection import Choice, choose
from ..formats.textfile import MissingFileError
from ..protocol.causes import EndKind
from ..protocol.folder import RunFolder
from ..protocol.plan import Expansion, Stage
from ..recipe.expand import sizes_of
from ..recipe.lister import Lister
from ..shards.sets import remove_surplus
from ..shards.surroundings import as_listed
from ..shards.unpacking import make_copies
from ..store.freshness import Freshness

LOOK_AGAIN_SECONDS = 1.0


def make_ready(folder: RunFolder, found: Expansion, freshness: Freshness, choice: Choice, may_redo: bool) -> Listed:
    """Unpack the inputs of the shards that are to run, and see which successes still hold."""
    packed = {id_: each for id_, each in found.details.items() if "piece" in each and each["piece"].get("packed")}
    to_run = [
        each["piece"]
        for id_, each in packed.items()
        if choice.includes(id_, each) and (may_redo or freshness.done_with.get(id_) != each["layout"])
    ]
    make_copies(to_run, folder.cache)
    found = dataclasses.replace(found, ids=IdList(found.ids))  # made here, and not on the loop
    return Listed(found, choice, freshness.check(found))


class _FirstListing(NamedTuple):
    """What `--only` wants of each stage, and the tasks of those that need not wait."""

    choices: dict[str, Choice]
    stages: dict[str, Listed]


class Expander:
    """Lists every stage that it can at the start, and each late one once its needs are met."""

    def __init__(
        self, folder: RunFolder, engine: Engine, handle: Callable[[Event], None], workers: Workers, cache_seconds: float
    ) -> None:
        self._folder, self._engine, self._state = folder, engine, engine.state
        self._handle, self._workers, self._cache_seconds = handle, workers, cache_seconds
        self._choices: dict[str, Choice] = {}
        self._late: dict[StageState, Future[Listed]] = {}
        self._first: Future[_FirstListing] | None = None
        self._choosing: Future[dict[str, Choice]] | None = None  # anew, after an edit
        self.is_ready = False  # nothing runs until every stage that can be listed at the start has been

    @property
    def is_busy(self) -> bool:
        return not self.is_ready or bool(self._late or self._choosing)

    def follow_edit(self) -> None:
        """What was being listed is of the plan before."""
        plan, self._late = self._state.plan, {}
        lister = Lister(plan.stages, as_listed(self._state))
        self._choosing = self._workers.start(lambda: choose(plan.stages, plan.only, lister.expand, plan.also))

    def prepare(self) -> bool:
        """Whether late stages can be listed."""
        if not self.is_ready:
            self._list_early()
        if self._choosing and self._choosing.done():
            self._take_choices(self._choosing)
        return self.is_ready and not self._choosing

    def step(self, stages: list[StageState]) -> None:
        for stage in dict.fromkeys([*self._late, *stages]):
            if stage.wanted and not stage.listed and not stage.error:
                self._list_late(stage)

    def _take_choices(self, choosing: Future[dict[str, Choice]]) -> None:
        self._choosing = None
        try:
            self._choices = choosing.result()
        except (OutlastError, OSError) as error:
            for name, stage in self._state.stages.items():
                if stage.wanted and not stage.listed:
                    self._handle(events.FailStage(name, str(error), bad_input=True))

    def _list_early(self) -> None:
        if self._first is None:
            state = self._state
            unlisted = [stage for stage in state.stages.values() if not stage.listed and not stage.error]
            early = {each.spec.name: Freshness(self._folder, state, each) for each in unlisted if not each.spec.is_late}
            lister = Lister(state.plan.stages, as_listed(state))
            work = functools.partial(self._expand_early, lister, early) if unlisted else lambda: _FirstListing({}, {})
            self._first = self._workers.start(functools.partial(patiently, work, state.plan.site.outage))
        if not self._first.done():
            return
        first, self._first = self._first, None  # it can hold a million ids
        try:
            self._choices, listed = first.result()
        except OutlastError as error:
            self._handle(events.End(EndKind.REFUSED, str(error)))
            return
        for name, stage in self._state.stages.items():
            if name in listed:
                self._list(stage, listed[name])
                if stage.error:
                    self._handle(events.End(EndKind.REFUSED))
                    return
            elif not stage.listed and stage.wanted and name in self._choices:
                self._handle(events.DeferStage(name, self._choices[name]))
        self.is_ready = True

    def _expand_early(self, lister: Lister, early: dict[str, Freshness]) -> _FirstListing:
        plan = self._state.plan
        choices = choose(plan.stages, plan.only, lister.expand, plan.also)
        found = {stage.name: lister.expand(stage) for stage in plan.stages if stage.name in early}
        listed = {name: self._make_ready(each, early[name], choices[name]) for name, each in found.items()}
        return _FirstListing(choices, listed)

    def _make_ready(self, found: Expansion, freshness: Freshness, choice: Choice) -> Listed:
        return make_ready(self._folder, found, freshness, choice, bool(self._state.plan.redo))

    def _list_late(self, stage: StageState) -> None:
        if stage not in self._late:
            if self._engine.dependencies.may_list(stage):
                lister = Lister.for_late(stage.spec, as_listed(self._state))
                freshness = Freshness(self._folder, self._state, stage)
                work = functools.partial(self._expand_late, stage.spec, lister, freshness)
                self._late[stage] = self._workers.start(
                    functools.partial(patiently, work, self._state.plan.site.outage)
                )
        elif self._late[stage].done():
            try:
                self._list(stage, self._late.pop(stage).result())
            except OutlastError as error:
                self._handle(events.FailStage(stage.spec.name, str(error), bad_input=True))

    def _expand_late(self, stage: Stage, lister: Lister, freshness: Freshness) -> Listed:
        """A file that another node has just written may be hidden from us for a while."""
        deadline, topology = time.monotonic() + self._cache_seconds, self._engine.topology
        while True:
            try:
                found = lister.expand(stage)
            except MissingFileError:
                if time.monotonic() >= deadline:
                    raise
                time.sleep(LOOK_AGAIN_SECONDS)
                continue
            if problems := [why for size in sizes_of(stage, found) if (why := topology.validate(stage, size))]:
                raise OutlastError(*problems)
            return self._make_ready(found, freshness, self._choices[stage.name])

    def _list(self, stage: StageState, listed: Listed) -> None:
        name = stage.spec.name
        self._handle(events.ListStage(name, listed.found, self._choices[name], listed.stale))
        if stage.error:
            return
        if stage.shard_sets:
            remove_surplus(self._folder, listed.found)
        targets = [target for shard_set in stage.shard_sets if (target := shard_set["merge"])]
        if stage.merged and not all(map(os.path.exists, targets)):
            self._handle(events.MergeChanged(name, exists=False))
