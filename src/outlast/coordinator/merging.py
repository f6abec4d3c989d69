"""Merging stages' shards, in the background."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future

from ..base.background import Workers
from ..base.errors import OutlastError
from ..base.patience import patiently
from ..core import events
from ..core.engine import Engine
from ..core.entities import StageState
from ..core.events import Event
from ..protocol.folder import RunFolder
from ..shards.merge import Merged, merge_stage


class Merger:
    """Merges a stage once all of its outputs are published, and nothing above it can still undo them."""

    def __init__(self, folder: RunFolder, engine: Engine, handle: Callable[[Event], None], workers: Workers) -> None:
        self._folder, self._engine, self._state = folder, engine, engine.state
        self._handle, self._workers = handle, workers
        self._merges: dict[StageState, Future[list[Merged]]] = {}
        self._abandoned = threading.Event()

    @property
    def is_busy(self) -> bool:
        return bool(self._merges)

    def step(self) -> None:
        if self._state.unpublished:
            return
        for stage in self._state.stages.values():
            if stage.merge_is_due and self._engine.dependencies.is_open(stage):
                self._merge(stage)

    def abandon(self) -> bool:
        """Whether every merge has stopped, and so has removed its draft."""
        self._abandoned.set()
        return all(merge.done() for merge in self._merges.values())

    def _merge(self, stage: StageState) -> None:
        if stage not in self._merges:
            work = functools.partial(merge_stage, self._folder, self._state, stage, abandoned=self._abandoned)
            self._merges[stage] = self._workers.start(
                functools.partial(patiently, work, self._state.plan.site.outage, self._abandoned)
            )
        elif self._merges[stage].done():
            try:
                self._merges.pop(stage).result()
            except OutlastError as error:
                self._handle(events.FailStage(stage.spec.name, str(error), bad_input=False))
            else:
                self._handle(events.MergeChanged(stage.spec.name, exists=True))
