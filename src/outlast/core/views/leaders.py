"""The tasks that lead in a metric, for the live display and the final summary.

Where no `search` or `best` names that metric, it is chosen by its name. The display says which, and which way it sorts.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import islice

from ...base.io.records import Json
from ...base.metrics import RESUMED, ROW_COUNTS, STEPS, SUMMED, TOTAL_STEPS, is_number
from ...base.taskid import params_of
from ...protocol.search import TRIAL, Best, Goal
from ...protocol.summary import Leader, Leaders
from ..graph.best import leaders, score_of
from ..state.measurements import metrics_at_peak
from ..state.records import SUCCEEDED, StageState
from ..state.run import RunState

LEADERS, METRICS_SHOWN, MOST_WINNERS = 3, 4, 8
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
    counts = (*SUMMED, *ROW_COUNTS, *RESUMED, *STEPS, TOTAL_STEPS)
    names = [key for key, value in metrics.items() if is_number(value) and key not in counts]
    return sorted(names, key=lambda name: (not _QUALITY.search(name), not _HELD_OUT.search(name)))


def goal_by_name(metric: str) -> Goal | None:
    """None if its name does not say which way it is better."""
    if is_lower_better(metric):
        return Goal(metric, is_lowest=True)
    return Goal(metric, is_lowest=False) if _HIGHER.search(metric) else None


def stated_best(state: RunState, stage: StageState) -> Best | None:
    """What the recipe ranks this stage's tasks by."""
    needs = (need for below in state.needing(stage) for need in below.spec.needs if need.stage == stage.spec.name)
    bests, search = (need.best._replace(top=1) for need in needs if need.best), stage.spec.search
    if search:  # a later stage may take it at its peak
        return next((best for best in bests if best.goal == search.goal), Best(search.goal))
    return next(bests, None)


def searches_of(state: RunState, tasks: Iterable[int]) -> list[list[int]]:
    """The trials of each combination of their stage's other parameters."""
    searches: dict[str, list[int]] = {}
    for task in tasks:
        searches.setdefault(repr(params_of(state.ids[task]) | {TRIAL: ""}), []).append(task)
    return list(searches.values())


def winners(state: RunState, chosen: list[int] | None) -> list[Leaders]:
    """The best success of each search, and of each other stage that has several to compare."""
    found, only = list[Leaders](), None if chosen is None else set(chosen)
    for stage in (each for each in state.stages.values() if each.counts[SUCCEEDED] and len(each.members) > 1):
        if not (state.metrics and (best := stated_best(state, stage) or _guessed_best(state, stage))):
            continue
        tasks = stage.members if only is None else filter(only.__contains__, stage.members)
        for group in searches_of(state, tasks) if stage.spec.search else [tasks]:
            found += (_as_leaders(state, task, best) for task in leaders(state, group, best))
            if len(found) >= MOST_WINNERS:
                return found
    return found


def _guessed_best(state: RunState, stage: StageState) -> Best | None:
    first = next(task for task in stage.members if state.status[task] == SUCCEEDED)
    names = filter(_QUALITY.search, ranked_metrics(state.metrics.get(first) or {}))
    goal = next(filter(None, map(goal_by_name, names)), None)
    return Best(goal) if goal and stage.counts[SUCCEEDED] > 1 else None


def _as_leaders(state: RunState, task: int, best: Best) -> Leaders:
    goal, found = best.goal, state.findings_of(task)
    then = metrics_at_peak(found, goal) if best.peak else {}
    metrics = {goal.metric: score_of(state, task, best)} | {key: then[key] for key in STEPS if key in then}
    leader = Leader(state.ids[task], False, metrics, state.details_of(task).get("sampled", {}))
    return Leaders(goal.metric, goal.is_lowest, [leader])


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
        running = {task: each.live.findings.metrics for task, each in state.assigned.items() if each.live}
        tasks = self._finished_candidates()
        if running:
            sample: int | None = next(reversed(running))
        else:
            sample = state.last_measured if state.last_measured in tasks else max(tasks, default=None)
        tasks |= running
        if sample is None or not (names := ranked_metrics(tasks[sample])):
            return None
        stage = state.stage_of[sample]
        stated = stated_best(state, stage)
        metric, is_lowest = stated.goal if stated else (names[0], is_lower_better(names[0]))
        rivals = [task for task, own in tasks.items() if state.stage_of[task] is stage and is_number(own.get(metric))]
        ranked = sorted(rivals, key=lambda task: (tasks[task][metric] * (1 if is_lowest else -1), task))
        self._best = list(islice((task for task in ranked if task not in running), LEADERS))
        shown = [*list(dict.fromkeys([metric, *names]))[:METRICS_SHOWN], *STEPS]
        rows = [
            Leader(
                state.ids[task],
                task in running,
                {key: tasks[task][key] for key in shown if is_number(tasks[task].get(key))},
                state.details_of(task).get("sampled", {}),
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
