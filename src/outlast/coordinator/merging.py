"""Merging stages' shards, in the background."""

from __future__ import annotations

import functools
import threading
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
from ..protocol.folder import RunFolder
from ..protocol.plan import ShardSet
from ..shards.merge import Merged, finished_shards, merge_stage


class _Merge(NamedTuple):
    """A merge that is under way."""

    result: Future[list[Merged]]
    abandoned: threading.Event
    shard_sets: list[ShardSet]  # that it is of


class Merger:
    """Merges a stage once all of its outputs are published, and nothing above it can still undo them."""

    def __init__(self, folder: RunFolder, engine: Engine, handle: Callable[[Event], None], workers: Workers) -> None:
        self._folder, self._engine, self._state = folder, engine, engine.state
        self._handle, self._workers = handle, workers
        self._merges: dict[StageState, _Merge] = {}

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
            if stage not in self._merges and stage.merge_is_due and self._engine.dependencies.is_open(stage):
                self._start(stage)

    def abandon(self) -> bool:
        """Whether every merge has stopped, and so has removed its draft."""
        for merge in self._merges.values():
            merge.abandoned.set()
        return all(merge.result.done() for merge in self._merges.values())

    def _start(self, stage: StageState) -> None:
        abandoned = threading.Event()
        work = functools.partial(
            merge_stage, self._folder, stage, finished_shards(self._state, stage), abandoned=abandoned
        )
        result = self._workers.start(functools.partial(patiently, work, self._state.plan.site.outage, abandoned))
        self._merges[stage] = _Merge(result, abandoned, stage.shard_sets)

    def _finish(self, stage: StageState, merge: _Merge) -> None:
        if merge.abandoned.is_set():
            return
        try:
            merge.result.result()
        except OutlastError as error:
            self._handle(events.FailStage(stage.spec.name, str(error), bad_input=False))
        else:
            self._handle(events.MergeChanged(stage.spec.name, exists=True))
