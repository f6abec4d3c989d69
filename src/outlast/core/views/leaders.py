"""The tasks that lead in a metric, for the live display.

No recipe names that metric, so it is chosen by its name. The display says which it is, and which way it sorts.
"""

from __future__ import annotations

import re
from itertools import islice

from ...base.io.records import Json
from ...base.metrics import RESUMED, ROW_COUNTS, STEPS, SUMMED, is_number
from ...protocol.summary import Leader, Leaders
from ..state.records import SUCCEEDED
from ..state.run import RunState

LEADERS, METRICS_SHOWN = 3, 4
RESULTS_A_LOOK = 20_000
# Short ones count only as whole words, or "sentiment" would be a time and "answer" a word error rate.
_LOWER = re.compile(
    r"loss(es)?\b|error|perplexity|latency|\b(errs?|ppl|r?mse|mae|nll|wer|cer|fid|seconds|(run|wall)?time|cost|bytes)\b"
)
_RATE = re.compile(r"\bper s(ec|econd)?\b")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_HIGHER = re.compile(r"acc|score|f1|auc|reward|bleu|rouge|precision|recall|iou|dice|r2|psnr", re.I)
_QUALITY = re.compile(r"loss|" + _HIGHER.pattern, re.I)
_HELD_OUT = re.compile(r"val|test|dev\b", re.I)


def is_lower_better(metric: str) -> bool:
    words = " ".join(_WORD.findall(metric)).lower()
    return bool(_LOWER.search(words)) and not _RATE.search(words)


def ranked_metrics(metrics: Json) -> list[str]:
    """Those that are numbers and no counts, the likeliest to be what a sweep is about first."""
    counts = (*SUMMED, *ROW_COUNTS, *RESUMED, *STEPS)
    names = [key for key, value in metrics.items() if is_number(value) and key not in counts]
    return sorted(names, key=lambda name: (not _QUALITY.search(name), not _HELD_OUT.search(name)))


class Leaderboard:
    """Within one stage: that of a running task which reports metrics, or else of the latest that did.

    Each poll takes in a limited number of results, so in a larger run a new leader shows only after a while.
    """

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._best: list[int] = []
        self._next_task = 0

    def look(self) -> Leaders | None:
        state = self._state
        running = {task: each.live.metrics for task, each in state.assigned.items() if each.live}
        tasks = self._finished_candidates()
        if running:
            sample: int | None = next(reversed(running))
        else:
            sample = state.last_measured if state.last_measured in tasks else max(tasks, default=None)
        tasks |= running
        if sample is None or not (names := ranked_metrics(tasks[sample])):
            return None
        metric, stage, is_lowest = names[0], state.stage_of[sample], is_lower_better(names[0])
        rivals = [task for task, own in tasks.items() if state.stage_of[task] is stage and is_number(own.get(metric))]
        ranked = sorted(rivals, key=lambda task: (tasks[task][metric] * (1 if is_lowest else -1), task))
        self._best = list(islice((task for task in ranked if task not in running), LEADERS))
        shown = [*names[:METRICS_SHOWN], *STEPS]
        rows = [
            Leader(
                state.ids[task],
                task in running,
                {key: tasks[task][key] for key in shown if is_number(tasks[task].get(key))},
            )
            for task in ranked[:LEADERS]
        ]
        return Leaders(metric, is_lowest, rows) if rows else None

    def _finished_candidates(self) -> dict[int, Json]:
        """The metrics of the next batch of results, of the best so far, and of the latest."""
        state = self._state
        done = (task for task in [*self._next_results(), *self._best, state.last_measured] if task in state.metrics)
        return {
            task: state.metrics[task] for task in done if state.status[task] == SUCCEEDED and state.membership[task]
        }

    def _next_results(self) -> list[int]:
        tasks = list(islice(self._state.metrics.since(self._next_task), RESULTS_A_LOOK))
        self._next_task = tasks[-1] + 1 if len(tasks) == RESULTS_A_LOOK else 0
        return tasks
