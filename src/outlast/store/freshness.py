"""Which of a stage's successes the files no longer bear out."""

from __future__ import annotations

import contextlib
import os
from typing import NamedTuple

from ..agent.inputs import InputReader, MissingInputError, patterns_for
from ..agent.places import TASK_DIR, declared_outputs, workdir_of
from ..base.patience import exists, may_pass
from ..base.spans import from_spans
from ..core.entities import SUCCEEDED, StageState
from ..core.events import Staleness
from ..core.state import RunState
from ..protocol.folder import RunFolder
from ..protocol.plan import Expansion, Stage, full_params
from .task_dirs import task_dir

CLOCK_MARGIN = 5.0  # between a node's clock and the file server's


class _Result(NamedTuple):
    """What is on record of one success."""

    id: str
    task_dir: str
    digest: str | None
    is_in_sight: bool  # it ran where our files are
    former_output: str | None  # of a shard that has left the stage


class _Running(NamedTuple):
    """An attempt whose digest is not known until it ends."""

    id: str
    task_dir: str
    started: float


class Freshness:
    """Made where the state may be read. `check` reads users' files, and may be called from another thread."""

    def __init__(self, folder: RunFolder, state: RunState, stage: StageState, spec: Stage | None = None) -> None:
        """`spec` is the one that an edit would give the stage."""
        self._spec = spec = spec or stage.spec
        self._first_began = stage.first_success_began
        self._results: dict[int, _Result] = {}
        done = (task for task in stage.members if state.status[task] == SUCCEEDED) if stage.shard_sets else ()
        self.done_with = {state.ids[task]: state.details[task]["layout"] for task in done}  # each shard's layout
        has_files = bool(spec.inputs or spec.outputs)
        for task in from_spans(stage.known) if has_files or spec.shards else ():
            output = None if state.membership[task] else state.details_of(task).get("output")
            if state.status[task] == SUCCEEDED and (has_files or output):
                hello, own = state.finisher(task).hello, task_dir(folder, state, task) or ""
                is_in_sight = hello is None or hello.shared
                former = folder.output(output) if output and task in state.output_bytes else None
                self._results[task] = _Result(state.ids[task], own, state.input_digests.get(task), is_in_sight, former)
        self._running = {
            task: _Running(state.ids[task], task_dir(folder, state, task) or "", each.started)
            for task, each in (state.assigned.items() if spec.inputs and stage.spec.inputs else ())
            if state.stage_of[task] is stage and each.started and (hello := each.agents[0].hello) and hello.shared
        }

    def check(self, found: Expansion) -> Staleness:
        stale, reader = Staleness(), InputReader()
        listed = set(found.ids) if self._results else set()
        for task, result in self._results.items():
            if result.id in listed:
                values = full_params(result.id, found.details.get(result.id)) | {TASK_DIR: result.task_dir}
                self._check_one(task, result, values, reader, stale)
        for task, running in self._running.items():
            values = full_params(running.id, found.details.get(running.id)) | {TASK_DIR: running.task_dir}
            with contextlib.suppress(MissingInputError, OSError):
                folder = workdir_of(self._spec.folder, self._spec.workdir, values)
                now = reader.read(patterns_for(self._spec.inputs or [], values), folder)
                if now.changed_at > running.started - CLOCK_MARGIN:
                    stale.touched[task] = now.digest
        return stale

    def _check_one(
        self, task: int, result: _Result, values: dict[str, str], reader: InputReader, stale: Staleness
    ) -> None:
        spec = self._spec
        folder = workdir_of(spec.folder, spec.workdir, values)
        outputs = declared_outputs(spec.outputs, values) if result.is_in_sight else []
        if gone := [path for path in outputs if not exists(os.path.join(folder, path))]:
            stale.lost_outputs[task] = gone[0]
        if (gone and spec.inputs is not None) or (result.former_output and not exists(result.former_output)):
            stale.tasks.append(task)
        elif spec.inputs:
            try:
                now = reader.read(patterns_for(spec.inputs, values), folder)
            except (MissingInputError, OSError) as error:
                if may_pass(error):
                    raise
                (stale.tasks if result.is_in_sight else stale.out_of_sight).append(task)
                return
            # A success from before the stage had `inputs` has no digest.
            if now.digest != result.digest if result.digest else now.changed_at >= self._first_began:
                stale.tasks.append(task)
