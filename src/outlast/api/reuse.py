"""Which of a program's tasks keep the result of an earlier run, and which run again."""

from __future__ import annotations

from ..base.taskid import stage_in
from ..base.text import plural
from ..core.reconcile.wording import reasons
from ..core.state.records import SUCCEEDED
from ..protocol.plan import Stage, TaskDetails
from ..protocol.provenance import ChangedTasks, Changes
from ..store.freshness import check_added
from ..store.history import History


class Reuse:
    """Looks at the files of the tasks that the run knows as they are added, and keeps count as they end."""

    def __init__(self, history: History, stage: Stage) -> None:
        self._history, self._stage = history, stage
        self._generations: dict[int, int] = {}  # of the known tasks that have not ended, when they were added
        self._attempts: dict[int, int] = {}
        self._reused = 0
        self._kept: list[Changes] = []
        self._rerun: list[Changes] = []

    def changed(self, tasks: dict[str, TaskDetails]) -> list[ChangedTasks]:
        history, state, known = self._history, self._history.state, {}
        stages = state.retired_stages | state.stages
        for task_id, details in tasks.items():
            is_unnamed_call = "call" in details and "given" not in details
            if is_unnamed_call or (stage := stages.get(stage_in(task_id))) is None:
                continue
            if (task := history.index.by_id(stage).get(task_id)) is not None and state.has_work(task):
                known[task] = details
                self._generations[task], self._attempts[task] = state.generation.get(task, 0), state.attempts[task]
        return check_added(history.folder, state, self._stage, known) if known else []

    def count(self, task: int) -> None:
        """Call it when the task has ended."""
        state = self._history.state
        if task not in self._generations:
            return
        generation, attempts = self._generations.pop(task), self._attempts.pop(task)
        if state.generation.get(task, 0) != generation:
            self._rerun.append(state.rerun_for.get(task, ()))
        elif state.status[task] == SUCCEEDED and state.attempts[task] == attempts:
            self._reused += 1
            self._kept += [state.kept[task]] if task in state.kept else []

    def lines(self) -> list[str]:
        if not (self._reused or self._rerun):
            return []
        lines = [f"Reused {plural(self._reused, 'result')} from {self._history.folder.shown}."]
        if self._kept:
            lines.append(f"That includes {plural(len(self._kept), 'stale result')}: {reasons(self._kept)}.")
        if self._rerun:
            lines.append(f"{plural(len(self._rerun), 'task')} ran again, since {reasons(self._rerun)}.")
        return lines
