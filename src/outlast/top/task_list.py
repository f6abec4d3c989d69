"""The list of a run's tasks. Only the rows on the screen are described, so it is as quick for 100,000."""

from __future__ import annotations

import time
from array import array
from itertools import compress

from ..base.metrics import is_number, step_of
from ..base.taskid import pair
from ..base.text import duration, number, some_of
from ..core.graph.selection import is_held
from ..core.state.records import ACTIVE, FAILED, PRUNED, RUNNING, SKIPPED, STATUS_NAMES, SUCCEEDED, WAITING
from ..core.state.run import RunState
from ..core.views.leaders import ranked_metrics, stated_best
from ..protocol.summary import Summary
from ..report.results import Result, results
from ..report.tasks import times_left
from ..store.history import History
from .pictures import Row

COLUMNS = ["task", "state", "time", "left", "node", "GPU", "tries", "about"]
_MOST_PRESSING_FIRST = (RUNNING, FAILED, WAITING, SKIPPED, SUCCEEDED, PRUNED)
_METRICS_SHOWN = 3


class TaskList:
    """A word of a search is a state's name, or else a part of an id or of a value."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._texts: list[str] = []  # made at the first search
        self._texts_as_of: object = None
        self._order: tuple[object, array[int]] = (None, array("I"))

    def in_order(self, search: str, version: int) -> array[int]:
        """`version` changes whenever the history has."""
        if self._order[0] != (search, version):
            self._order = (search, version), self._sorted(search.lower().split())
        return self._order[1]

    def _sorted(self, words: list[str]) -> array[int]:
        state, tasks = self._history.state, array("I")
        named = [status for status in _MOST_PRESSING_FIRST if STATUS_NAMES[status] in words]
        for status in named or _MOST_PRESSING_FIRST:
            has_it = state.status.translate(bytes(each == status for each in range(256)))
            tasks.extend(filter(state.membership.__getitem__, compress(range(len(has_it)), has_it)))
        for word in (word for word in words if word not in STATUS_NAMES):
            texts = self._searched(state)
            tasks = array("I", (task for task in tasks if word in texts[task]))
        return tasks

    def _searched(self, state: RunState) -> list[str]:
        as_of = (
            id(state),
            state.plan.session,
            state.edits,
            len(state.ids),
            state.sequence if state.plan.has_a_search else 0,
        )
        if self._texts_as_of != as_of:
            self._texts, self._texts_as_of = [task_id.lower() for task_id in state.ids], as_of
            for task in state.details:
                self._texts[task] += " ".join(map(pair, (params := state.params(task)), params.values())).lower()
        return self._texts

    def rows(self, tasks: list[int], summary: Summary) -> list[Row]:
        history, left = self._history, times_left(self._history, summary.is_live)
        use = {each.id: each.gpu_util_pct for each in summary.gpus if each.gpu_util_pct is not None}
        rows = []
        for task, result in zip(tasks, results(history, tasks, summary.is_live), strict=True):
            attempts = history.attempts(task)
            last = attempts[-1] if attempts and result.state not in ("waiting", "skipped") else None
            state = "cancelled" if history.state.is_cancelled(task) else result.state
            cells = [
                result.id,
                "stale" if result.stale and state == "succeeded" else state,
                duration(max(0, round(time.time() - last.started) if last.wall is None else last.wall)) if last else "",
                duration(max(1, left[task])) if task in left else "",
                last.node if last else "",
                f"{use[result.id]}%" if result.id in use else "",
                str(len(attempts) or ""),
                self._about(task, result, summary),
            ]
            rows.append(Row(str(task), cells[1], cells))
        return rows

    def _about(self, task: int, result: Result, summary: Summary) -> str:
        state = self._history.state
        if result.state == "waiting":
            return self._waits_for(task, summary)
        if result.state == "skipped":
            return "what it needs did not succeed"
        if result.state == "failed":
            last = self._history.attempts(task)[-1]
            return ": ".join(filter(None, [last.why, *last.tail[-1:]]))
        best = stated_best(state, state.stage_of[task])
        names = dict.fromkeys([*([best.goal.metric] if best else []), *ranked_metrics(result.metrics)])
        shown = [f"{name}={number(result.metrics[name])}" for name in names if is_number(result.metrics.get(name))]
        step = step_of(result.metrics)
        values = state.details_of(task).get("sampled", {})
        steps = [] if step is None else [f"step={number(step)}"]
        return " ".join([*shown[:1], *steps, *shown[1:_METRICS_SHOWN], *map(pair, values, values.values())])

    def _waits_for(self, task: int, summary: Summary) -> str:
        """In a few words. `why` has the whole of it, and may read every task for that."""
        state, stage = self._history.state, self._history.state.stage_of[task]
        if not summary.is_live or state.membership[task] != ACTIVE:
            return "for the next run"
        if task in state.assigned:
            return f"next in line on {state.assigned[task].agents[0].node}"
        if stage.halted or is_held(state, task):
            return "its stage is paused" if stage.halted else "held"
        if not self._history.dependencies.is_ready(task):
            return f"for {some_of([need.stage for need in stage.spec.needs]) or 'the tasks that it needs'}"
        if 0 < (stage.spec.max_parallel or 0) <= stage.counts[RUNNING]:
            return f"at max_parallel: {stage.spec.max_parallel}"
        waits = summary.stage_waits.get(stage.spec.name) or summary.waiting_for
        return f"for {waits[0]}" if waits else f"for room: {state.size(task).describe()}"
