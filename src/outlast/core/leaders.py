"""The tasks that lead in a metric, for the live display.

No recipe names that metric, so it is chosen by its name. The display says which it is, and which way it sorts.
"""

from __future__ import annotations

import heapq
import re

from ..base.metrics import RESUMED, ROW_COUNTS, STEPS, SUMMED, is_number
from ..base.records import Json
from ..protocol.summary import Leader, Leaders
from .entities import SUCCEEDED
from .state import RunState

LEADERS, METRICS_SHOWN = 3, 4
_LOWER = re.compile(r"loss|err|perplexity|ppl|mse|mae|nll|wer\b|cer\b|fid\b|latency|seconds|time|cost|bytes", re.I)
_HIGHER = re.compile(r"acc|score|f1|auc|reward|bleu|rouge|precision|recall|iou|dice|r2|psnr", re.I)
_QUALITY = re.compile(r"loss|" + _HIGHER.pattern, re.I)
_HELD_OUT = re.compile(r"val|test|dev\b", re.I)


def is_lower_better(metric: str) -> bool:
    return bool(_LOWER.search(metric))


def ranked_metrics(metrics: Json) -> list[str]:
    """Those that are numbers and no counts, the likeliest to be what a sweep is about first."""
    counts = (*SUMMED, *ROW_COUNTS, *RESUMED, *STEPS)
    names = [key for key, value in metrics.items() if is_number(value) and key not in counts]
    return sorted(names, key=lambda name: (not _QUALITY.search(name), not _HELD_OUT.search(name)))


def leaders_of(state: RunState) -> Leaders | None:
    """Within one stage: that of a running task which reports metrics, or else of the latest that did."""
    running = {task: each.live.metrics for task, each in state.assigned.items() if each.live}
    latest = running or state.metrics
    if (sample := next(reversed(latest), None)) is None or not (names := ranked_metrics(latest[sample])):
        return None
    metric, stage, is_lowest = names[0], state.stage_of[sample], is_lower_better(names[0])
    done = (task for task in state.metrics if state.status[task] == SUCCEEDED and state.membership[task])
    tasks = {task: state.metrics[task] for task in done} | running
    rivals = (task for task, own in tasks.items() if state.stage_of[task] is stage and is_number(own.get(metric)))
    best = (heapq.nsmallest if is_lowest else heapq.nlargest)(LEADERS, rivals, key=lambda task: tasks[task][metric])
    shown = [*names[:METRICS_SHOWN], *STEPS]
    rows = [
        Leader(
            state.ids[task],
            task in running,
            {key: tasks[task][key] for key in shown if is_number(tasks[task].get(key))},
        )
        for task in best
    ]
    return Leaders(metric, is_lowest, rows) if rows else None
