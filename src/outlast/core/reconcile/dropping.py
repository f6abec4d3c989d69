"""Tasks that an edit has taken out of the recipe. They still finish, but cannot fail the run or hold it up."""

from __future__ import annotations

from ...base.compact.spans import to_spans
from ...base.taskid import as_flags
from ...base.text import plural
from ...protocol.plan import Expansion, Stage, TaskDetails, full_params
from ...protocol.steering import DIR_FLAG, TasksUnlisted
from ..decisions import Recorder
from ..graph.selection import flags_for
from ..scheduling.topology import Topology
from ..state.records import ACTIVE, FAILED, RUNNING, SKIPPED, SUCCEEDED, WAITING, StageState
from ..state.run import RunState

TASKS_NAMED = 3


class Dropping:
    """Call `review` before the run is taken for finished."""

    def __init__(self, out: Recorder, topology: Topology) -> None:
        self._out, self._state, self._topology = out, out.state, topology
        self._polled_at: tuple[int, ...] = ()

    def after_edit(self) -> list[str]:
        """What to tell the user."""
        lines = []
        for name, stage in self._state.stages.items():
            if misfits := [task for task in sorted(stage.dropped) if self._no_longer_fits(task)]:
                self._out.record(TasksUnlisted(name, to_spans(misfits)))
                lines.append(
                    f"{name}: {plural(len(misfits), 'task')} that left the recipe will not run, "
                    "since the site no longer has room."
                )
            if unfinished := _describe(self._state, stage):
                lines.append(f"{name}: {unfinished}")
        return lines

    def review(self) -> None:
        """Unlist those that will not succeed."""
        state = self._state
        if not state.dropping:
            return
        stages = [stage for stage in state.stages.values() if stage.dropped]
        stopping = sum(task in state.cancelled for task in state.assigned) if stages and state.cancelled else 0
        losses = sum(stage.counts[FAILED] + stage.counts[SKIPPED] for stage in stages)
        # A look at every dropped task is worth it only when one of these counts has changed.
        signs = (state.edits, losses, len(state.cancelled), stopping, len(state.retry_states))
        if signs == self._polled_at:
            return
        self._polled_at = signs
        shrunk: set[str] = set()
        for stage in stages:
            is_whole = len(stage.dropped) == len(stage.members)
            lacks_its_needs = is_whole and any(need.stage in shrunk for need in stage.spec.needs)
            if lost := [task for task in sorted(stage.dropped) if self._is_lost(task, lacks_its_needs)]:
                shrunk.add(stage.spec.name)
                self._out.record(TasksUnlisted(stage.spec.name, to_spans(lost)))
                self._polled_at = ()

    def _is_lost(self, task: int, lacks_its_needs: bool) -> bool:
        status = self._state.status[task]
        if status == WAITING:
            return lacks_its_needs or self._state.membership[task] != ACTIVE or self._no_longer_fits(task)
        return status in (FAILED, SKIPPED)

    def _no_longer_fits(self, task: int) -> bool:
        state = self._state
        return state.status[task] == WAITING and bool(self._topology.validate(state.spec(task), state.size(task)))


def dropped_by(state: RunState, stage: StageState, found: Expansion) -> list[int]:
    named = set(found.ids)
    return [task for task in stage.members if state.ids[task] not in named]


def details_to_keep(state: RunState, stage: StageState, new: Stage, task: int, found: Expansion) -> TaskDetails:
    """One that lacks a parameter of the new tasks keeps the old spec, since the new script would find that empty."""
    details, old, first = state.details_of(task), stage.spec, next(iter(found.ids))
    lacks_one = not full_params(first, found.details.get(first)).keys() <= state.params(task).keys()
    if "revision" in details or state.status[task] == SUCCEEDED:
        return details
    if lacks_one and stage.is_revised_by(new):
        return {"resources": old.resources.to_json(), **details, "revision": stage.revision}
    return {"resources": old.resources.to_json(), **details} if new.sizing else details


def _describe(state: RunState, stage: StageState) -> str | None:
    """Those that are still to finish, and how to stop them."""
    unfinished = [
        task
        for task in sorted(stage.dropped)
        if state.status[task] in (WAITING, RUNNING) and state.membership[task] == ACTIVE
    ]
    if not unfinished:
        return None
    others = [state.params(task) for task in stage.members if task not in stage.dropped]
    flags = flags_for(stage.spec, [state.params(task) for task in unfinished], others)
    each = [flags] if flags else [as_flags("--only", state.ids[task]) for task in unfinished[:TASKS_NAMED]]
    commands = ", ".join(f"`outlast cancel {own}{DIR_FLAG}`" for own in each)
    more = " and so on" if not flags and len(unfinished) > TASKS_NAMED else ""
    return f"{plural(len(unfinished), 'task')} that left the recipe will still finish. To stop that: {commands}{more}."
