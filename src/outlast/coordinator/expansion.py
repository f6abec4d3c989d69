"""Listing stages' tasks. It reads users' files, and so is done in the background."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from ..base.background import Workers
from ..base.errors import OutlastError
from ..base.patience import patiently
from ..core import events
from ..core.engine import Engine
from ..core.entities import StageState
from ..core.events import Event
from ..core.selection import Choice, choose
from ..formats.textfile import MissingFileError
from ..protocol.causes import EndKind
from ..protocol.folder import RunFolder
from ..protocol.plan import Expansion, Stage
from ..recipe.expand import expand, sizes_of
from ..shards.sets import remove_surplus

LOOK_AGAIN_SECONDS = 1.0


class _FirstListing(NamedTuple):
    """What `--only` wants of each stage, and the tasks of those that need not wait."""

    choices: dict[str, Choice]
    expansions: dict[str, Expansion]


class Expander:
    """Lists every stage that it can at the start, and each late one once its needs are met."""

    def __init__(
        self, folder: RunFolder, engine: Engine, handle: Callable[[Event], None], workers: Workers, cache_seconds: float
    ) -> None:
        self._folder, self._engine, self._state = folder, engine, engine.state
        self._handle, self._workers, self._cache_seconds = handle, workers, cache_seconds
        self._choices: dict[str, Choice] = {}
        self._late: dict[StageState, Future[Expansion]] = {}
        self._first: Future[_FirstListing] | None = None
        self.is_ready = False  # nothing runs until every stage that can be listed at the start has been

    @property
    def is_busy(self) -> bool:
        return not self.is_ready or bool(self._late)

    def step(self) -> None:
        if not self.is_ready:
            self._list_early()
        if not self.is_ready:
            return
        for stage in self._state.stages.values():
            if stage.wanted and not stage.listed and not stage.error:
                self._list_late(stage)

    def _list_early(self) -> None:
        if self._first is None:
            unlisted = {name for name, stage in self._state.stages.items() if not stage.listed and not stage.error}
            self._first = self._workers.start(functools.partial(self._expand_early, unlisted))
        if not self._first.done():
            return
        first, self._first = self._first, None  # it can hold a million ids
        try:
            self._choices, expansions = first.result()
        except OutlastError as error:
            self._handle(events.End(EndKind.REFUSED, str(error)))
            return
        for name, stage in self._state.stages.items():
            if name in expansions:
                self._list(stage, expansions[name])
                if stage.error:
                    self._handle(events.End(EndKind.REFUSED))
                    return
            elif not stage.listed and name in self._choices:
                self._handle(events.DeferStage(name, self._choices[name]))
        self.is_ready = True

    def _expand_early(self, unlisted: set[str]) -> _FirstListing:
        plan, expansions = self._state.plan, dict[str, Expansion]()

        def once(stage: Stage) -> Expansion:
            if stage.name not in expansions:
                expansions[stage.name] = self._expand(stage)
            return expansions[stage.name]

        choices = choose(plan.stages, plan.only, once) if unlisted else {}
        early = [stage for stage in plan.stages if stage.name in unlisted and not stage.is_late]
        return _FirstListing(choices, {stage.name: once(stage) for stage in early})

    def _expand(self, stage: Stage) -> Expansion:
        return patiently(functools.partial(expand, stage), self._state.plan.site.outage)

    def _list_late(self, stage: StageState) -> None:
        if stage not in self._late:
            if self._engine.dependencies.may_list(stage):
                self._late[stage] = self._workers.start(functools.partial(self._expand_patiently, stage.spec))
        elif self._late[stage].done():
            try:
                self._list(stage, self._late.pop(stage).result())
            except OutlastError as error:
                self._handle(events.FailStage(stage.spec.name, str(error), bad_input=True))

    def _expand_patiently(self, stage: Stage) -> Expansion:
        """A file that another node has just written may be hidden from us for a while."""
        deadline, topology = time.monotonic() + self._cache_seconds, self._engine.topology
        while True:
            try:
                found = self._expand(stage)
            except MissingFileError:
                if time.monotonic() >= deadline:
                    raise
                time.sleep(LOOK_AGAIN_SECONDS)
                continue
            if problems := [why for size in sizes_of(stage, found) if (why := topology.validate(stage, size))]:
                raise OutlastError(*problems)
            return found

    def _list(self, stage: StageState, found: Expansion) -> None:
        name = stage.spec.name
        self._handle(events.ListStage(name, found, self._choices[name]))
        if stage.error:
            return
        for shard_set in stage.shard_sets:
            remove_surplus(self._folder.output(shard_set["outputs"]), shard_set["count"])
        targets = [target for shard_set in stage.shard_sets if (target := shard_set["merge"])]
        if stage.merged and not all(map(os.path.exists, targets)):
            self._handle(events.MergeChanged(name, exists=False))
