"""`hold`, `release` and `prioritize`: the user's say in which tasks start."""

from __future__ import annotations

from ...base.compact.spans import to_spans
from ...base.text import plural
from ...protocol.plan import Filter
from ...protocol.steering import HoldChanged, TasksPrioritized
from ..decisions import Recorder
from ..graph.dependencies import Changes, Dependencies
from ..graph.selection import is_held, matches, may_match, select
from ..state.records import ACTIVE, RUNNING, WAITING, StageState
from .ready import ReadyQueues


class Ordering:
    """Each method returns what to tell the user."""

    def __init__(self, out: Recorder, dependencies: Dependencies, queues: ReadyQueues) -> None:
        self._out, self._state = out, out.state
        self._dependencies, self._queues = dependencies, queues

    def hold(self, only: Filter) -> list[str]:
        state, tasks = self._state, self._unstarted(select(self._state, only))
        self._change(HoldChanged(only, is_held=True))
        running = sum(each.started is not None for each in state.assigned.values())
        rest = f" {plural(running, 'task')} will run on." if running else ""
        return [f"Holding {plural(len(tasks), 'task')} that had not started.{rest}"]

    def release(self, only: Filter) -> list[str]:
        state = self._state
        if not state.holds:
            return ["Nothing is held."]
        were_held = [task for task in self._unstarted(select(state, {})) if is_held(state, task)]
        self._change(HoldChanged(only, is_held=False))
        still_held = sum(is_held(state, task) for task in were_held)
        if state.holds and not still_held and all(each.only for each in state.holds):
            self._change(HoldChanged({}, is_held=False))
        rest = f" Still held: {still_held:,}." if still_held else ""
        return [f"Released {plural(len(were_held) - still_held, 'task')}.{rest}"]

    def prioritize(self, only: Filter) -> list[str]:
        state = self._state
        own = self._unstarted(select(state, only))
        unlisted = [stage for stage in state.stages.values() if not stage.listed and may_match(only, stage.spec)]
        tasks = self._put_forward(own, unlisted, max(state.priority_filters, default=0) + 1, only)
        if not (tasks or unlisted):
            return ["Nothing has changed, since none of those tasks is waiting."]
        needed = f", after {len(tasks) - len(own):,} that they need" if len(tasks) > len(own) else ""
        lines = [f"{plural(len(own), 'task')} will start next{needed}."]
        lines += [f"So will those of {stage.spec.name}, once it is listed." for stage in unlisted]
        if held := sum(is_held(state, task) for task in tasks) if state.holds else 0:
            lines.append(f"Held until `outlast release`: {held:,} of them.")
        return lines

    def after_listing(self, stage: StageState) -> None:
        state = self._state
        for level, only in list(state.priority_filters.items()):
            behind = (task for task in self._unstarted(list(stage.members)) if state.priority.get(task, 0) < level)
            if own := [task for task in behind if matches(only, stage.spec, state.ids[task], state.details.get(task))]:
                self._put_forward(own, [], level, only)

    def _change(self, fact: HoldChanged) -> None:
        self._out.record(fact)
        self._queues.update(Changes(list(self._state.stages.values()), []))

    def _unstarted(self, tasks: list[int]) -> list[int]:
        state = self._state
        return [
            task
            for task in tasks
            if state.membership[task] == ACTIVE
            and (state.status[task] == WAITING or (state.status[task] == RUNNING and not state.assigned[task].started))
        ]

    def _put_forward(self, own: list[int], unlisted: list[StageState], level: int, only: Filter) -> list[int]:
        """Raise these tasks to that level, with all that they and the unlisted stages need. Returns those raised."""
        priority = self._state.priority
        tasks = sorted(task for task in self._with_needs(own, unlisted) if priority.get(task, 0) <= level)
        self._out.record(TasksPrioritized(to_spans(tasks), level, only))
        self._queues.update(Changes([], tasks))
        return tasks

    def _with_needs(self, own: list[int], unlisted: list[StageState]) -> set[int]:
        """These tasks, and the unstarted ones that they or the unlisted stages need, however indirectly."""
        state, found = self._state, set(own)
        stages = [need.stage for stage in unlisted for need in stage.spec.needs]  # that are needed whole
        pending, seen = list(own), set[str]()
        while pending or stages:
            if pending:
                task = pending.pop()
                stages += (need.stage for need in state.stage_of[task].spec.needs if not need.same)
                needed = self._dependencies.sources(task)
            else:
                stage = state.stages[stages.pop()]
                if stage.spec.name in seen:
                    continue
                seen.add(stage.spec.name)
                if not stage.listed:
                    stages += (need.stage for need in stage.spec.needs)
                needed = list(stage.members)
            new = set(self._unstarted(needed)) - found
            pending += new
            found |= new
        return found
