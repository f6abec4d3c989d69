"""Gathers the rows that the shards of each `map` have rejected into one file."""

from __future__ import annotations

import contextlib
import os
import shutil

from ...base.clock import Clock
from ...base.io.records import make_folders
from ...core.state.records import Rejects, StageState
from ...core.state.run import RunState
from ...rundir.folder import RunFolder
from ...rundir.paths import attempt_name
from ..pacing import Throttle

WRITE_EVERY, WRITING_SHARE = 0.5, 0.02


def source_of(folder: RunFolder, task: int, rejects: Rejects) -> str:
    return folder.agent(rejects.agent).rejects(attempt_name(task, rejects.attempt))


class RejectsFiles:
    """Each holds the rejects of its stage's accepted attempts, in the order of the shards."""

    def __init__(self, folder: RunFolder, state: RunState, clock: Clock) -> None:
        self._folder, self._state = folder, state
        self._writing = Throttle(clock, WRITE_EVERY, WRITING_SHARE)
        self._written: dict[str, dict[int, Rejects]] = {}

    def refresh(self) -> None:
        self._writing.run(self.write)

    def write(self) -> None:
        state = self._state
        for name, stage in state.stages.items():
            if not (stage.listed and stage.shard_sets):
                continue
            own = stage.rejects.items()
            due = {task: each for task, each in own if state.membership[task] and task not in state.unpublished}
            if due != self._written.get(name):
                self._write(stage, due)
                self._written[name] = due

    def _write(self, stage: StageState, rejects: dict[int, Rejects]) -> None:
        target = self._folder.rejects(stage.spec.name)
        if not rejects:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(target)
            return
        os.stat(self._folder.marker)  # so that a run which was deleted is not brought back
        make_folders(os.path.dirname(target))
        with open(os.open(f"{target}.draft", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644), "wb") as draft:
            for task in (task for task in stage.members if task in rejects):
                with (
                    contextlib.suppress(FileNotFoundError),
                    open(source_of(self._folder, task, rejects[task]), "rb") as own,
                ):
                    shutil.copyfileobj(own, draft)
        os.replace(f"{target}.draft", target)
