"""Deleting the task folders and shard outputs that a rerun has replaced, once the replacement has succeeded."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Callable
from concurrent.futures import Future

from ...base.background import Workers
from ...base.clock import Clock
from ...base.compact.spans import to_spans
from ...core import events
from ...core.events import Event
from ...core.state.records import StageState
from ...core.state.run import RunState
from ...protocol import facts
from ...protocol.plan import ShardSet
from ...rundir.folder import RunFolder
from ...shards.sets import remove_surplus
from ..pacing import Throttle

POLL_EVERY, LOOKING_SHARE = 1.0, 0.02


class OldWork:
    """Deletes nothing before the journal, with the successes that replace it, has been synced by `secure`."""

    def __init__(
        self,
        folder: RunFolder,
        state: RunState,
        handle: Callable[[Event], None],
        workers: Workers,
        clock: Clock,
        secure: Callable[[], None],
    ) -> None:
        self._folder, self._state, self._handle = folder, state, handle
        self._workers, self._secure = workers, secure
        self._polling = Throttle(clock, POLL_EVERY, LOOKING_SHARE)
        self._removing: Future[dict[int, int]] | None = None  # gives the generation that replaced each task's folders
        self._cleared: dict[StageState, list[ShardSet]] = {}

    @property
    def is_busy(self) -> bool:
        return self._removing is not None

    def step(self, stages: list[StageState], is_urgent: bool) -> None:
        """`stages` may have finished since the last call."""
        state = self._state
        if self._removing and self._removing.done():
            removed, self._removing = self._removing.result(), None
            gone = [task for task in removed if removed[task] == state.generation.get(task, 0)]
            self._handle(events.Record(facts.OldFoldersRemoved(to_spans(gone))))
        if state.old_folders and not self._removing:
            if is_urgent:
                self._remove_folders()
            else:
                self._polling.run(self._remove_folders)
        for stage in (each for each in stages if each.shard_sets and each.all_succeeded and not state.unpublished):
            if self._cleared.get(stage) is not stage.shard_sets:
                self._cleared[stage] = stage.shard_sets
                self._secure()
                with contextlib.suppress(OSError):  # the next run tries again
                    remove_surplus(
                        self._folder, stage.shard_sets, [state.details[task]["output"] for task in stage.members]
                    )

    def _remove_folders(self) -> None:
        state = self._state
        done = (task for task in sorted(state.old_folders) if state.has_result(task))
        generations = {task: state.generation.get(task, 0) for task in done if task not in state.unpublished}
        paths = [
            self._folder.task_dir(state.ids[task], each) for task in generations for each in range(generations[task])
        ]

        def remove() -> dict[int, int]:
            for path in paths:
                shutil.rmtree(path, ignore_errors=True)
            return generations

        if generations:
            self._secure()
            self._removing = self._workers.start(remove)
