"""`needs[].best`: the successes that lead in a metric."""

from __future__ import annotations

import heapq
import json
from collections.abc import Iterable

from ...base.errors import did_you_mean
from ...base.metrics import hides_a_number, is_number
from ...base.text import shorten
from ...protocol.search import Best
from ..state.measurements import peak_of
from ..state.records import SUCCEEDED
from ..state.run import RunState

HOW_TO_REPORT = "A task reports metrics with `outlast.record`, or as JSON lines in $OUTLAST_METRICS."


def score_of(state: RunState, task: int, best: Best) -> float | None:
    """None if it has no finite number to show."""
    value = peak_of(state.findings_of(task), best.goal) if best.peak else state.metrics_of(task).get(best.goal.metric)
    return value if is_number(value) else None


def leaders(state: RunState, tasks: Iterable[int], best: Best) -> list[int]:
    """Of the successes among these, the best first."""
    scores = ((score_of(state, task, best), task) for task in tasks if state.status[task] == SUCCEEDED)
    ranked = ((best.goal.rank(score), task) for score, task in scores if score is not None)
    return [task for _, task in heapq.nsmallest(best.top, ranked)]


def why_unranked(state: RunState, tasks: Iterable[int], metric: str) -> str | None:
    """Why these successes cannot be ranked, if one has the metric in a form that hides it, or none has it at all."""
    known: set[str] = set()
    for task in tasks:
        metrics = state.metrics_of(task)
        known.update(metrics)
        if hides_a_number(value := metrics.get(metric)):
            shown = shorten(json.dumps(value), 40)
            return f'{state.ids[task]} reported "{metric}" as {shown}, which cannot be ranked. Report a plain number.'
    if metric in known:
        return None
    return f'no task has reported "{metric}". {did_you_mean(metric, known) if known else HOW_TO_REPORT}'
