"""The work around stages that reads or writes users' files: listing their tasks and merging their shards."""

from __future__ import annotations

import functools
import os
import threading
import time

from ..backends.base import Backend, RunEnded
from ..base.background import Background
from ..base.errors import OutlastError
from ..core.engine import Engine
from ..core.selection import Choice, choose
from ..core.state import StageState
from ..protocol.plan import Expansion, Stage
from ..recipe.expand import MissingFileError, expand, sizes_of
from ..shards.merge import merge_stage
from ..shards.sets import remove_surplus
from ..store.folder import RunFolder

Listed = tuple[dict[str, Choice], dict[str, Expansion]]


class Chores:
    def __init__(self, folder: RunFolder, engine: Engine, backend: Backend, wake: threading.Event) -> None:
        self._folder, self._engine, self._backend, self._wake = folder, engine, backend, wake
        self._choices: dict[str, Choice] = {}
        self._late: dict[StageState, Background[Expansion]] = {}
        self._merges: dict[StageState, Background[object]] = {}
        self.abandoned = threading.Event()
        unlisted = {name for name, stage in engine.ledger.stages.items() if not stage.listed and not stage.error}
        self._first: Background[Listed] | None = Background(lambda: self._expand_early(unlisted), wake)

    @property
    def is_ready(self) -> bool:
        """Nothing runs until every stage that can be listed at the start has been."""
        return self._first is None

    @property
    def is_busy(self) -> bool:
        return bool(self._first or self._late or self._merges)

    @property
    def is_merging(self) -> bool:
        return not all(merge.is_done for merge in self._merges.values())

    def tick(self) -> None:
        if self._first:
            if not self._first.is_done:
                return
            self._list_early(self._first)
        for stage in self._engine.ledger.stages.values():
            self._engine.refresh()
            if stage.wanted and not stage.listed and not stage.error:
                self._list_late(stage)
            elif stage.merge_is_due and self._engine.gates.is_settled(stage) and not self._engine.ledger.unpublished:
                self._merge(stage)

    def _expand_early(self, unlisted: set[str]) -> Listed:
        plan, expansions = self._engine.ledger.plan, dict[str, Expansion]()

        def once(stage: Stage) -> Expansion:
            if stage.name not in expansions:
                expansions[stage.name] = expand(stage)
            return expansions[stage.name]

        choices = choose(plan.stages, plan.only, once) if unlisted else {}
        return choices, {
            stage.name: once(stage) for stage in plan.stages if stage.name in unlisted and not stage.is_late
        }

    def _list_early(self, work: Background[Listed]) -> None:
        ledger = self._engine.ledger
        try:
            self._choices, expansions = work.result()
        except OutlastError as error:
            raise RunEnded("refused", str(error)) from None
        self._first = None
        for name, stage in ledger.stages.items():
            is_retried = ledger.plan.retry is not None and bool(stage.members)
            if name in expansions:
                self._list(stage, expansions[name])
                if stage.error:
                    raise RunEnded("refused", "")
            elif not stage.listed and name in self._choices and not self._choices[name] and not is_retried:
                self._engine.record({"t": "passed_over", "stage": name})
            elif not stage.listed and name in self._choices:
                self._engine.await_listing(stage, self._choices[name])

    def _list_late(self, stage: StageState) -> None:
        if stage not in self._late:
            if self._engine.gates.may_list(stage):
                self._late[stage] = Background(functools.partial(self._expand_patiently, stage.spec), self._wake)
        elif self._late[stage].is_done:
            try:
                self._list(stage, self._late.pop(stage).result())
            except OutlastError as error:
                self._engine.fail_stage(stage, str(error), bad_input=True)

    def _expand_patiently(self, stage: Stage) -> Expansion:
        """A file that another node has just written may be hidden from us for a while."""
        deadline = time.monotonic() + self._backend.cache_seconds
        while True:
            try:
                found = expand(stage)
            except MissingFileError:
                if time.monotonic() >= deadline:
                    raise
                time.sleep(1)
                continue
            if problems := [why for size in sizes_of(stage, found) if (why := self._backend.objection(stage, size))]:
                raise OutlastError(*problems)
            return found

    def _list(self, stage: StageState, found: Expansion) -> None:
        self._engine.list_stage(stage, found, self._choices[stage.spec.name])
        for shard_set in stage.shard_sets if not stage.error else ():
            remove_surplus(self._folder.output(shard_set["outputs"]), shard_set["count"])
        if stage.merged and not all(os.path.exists(each["merge"]) for each in stage.shard_sets if each.get("merge")):
            self._engine.record({"t": "merged", "stage": stage.spec.name, "done": False})

    def _merge(self, stage: StageState) -> None:
        if stage not in self._merges:
            work = functools.partial(merge_stage, self._folder, self._engine.ledger, stage, abandoned=self.abandoned)
            self._merges[stage] = Background(work, self._wake)
        elif self._merges[stage].is_done:
            try:
                self._merges.pop(stage).result()
                self._engine.record({"t": "merged", "stage": stage.spec.name, "done": True})
            except OutlastError as error:
                self._engine.fail_stage(stage, str(error), bad_input=False)
