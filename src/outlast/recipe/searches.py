"""How a `search` fits in with a stage's other keys."""

from __future__ import annotations

from collections.abc import Iterator

from ..base.taskid import variables_in
from ..protocol.plan import Stage
from ..protocol.search import TRIAL
from ..search.extra import why_unavailable
from .syntax.document import Problems


def add_trials(stage: Stage, problems: Problems) -> None:
    """As the first axis of its matrix, so that the searches of several combinations take turns."""
    if stage.search is None:
        return
    axes = {name for product in stage.matrix for name in product}
    for name in sorted(axes.intersection([TRIAL, *stage.search.names])):
        problems.include(f'{stage.at("matrix")}: "{name}" is a parameter of the `search` too. Keep it in one place.')
    numbers = {"range": [0, stage.search.trials - 1, 1, 0], "where": stage.where["search"]}
    stage.matrix = [{TRIAL: numbers} | product for product in stage.matrix or [{}]]


def note_rankings(stages: dict[str, Stage]) -> None:
    for stage in stages.values():
        named = [(stage.name, stage.search.goal)] if stage.search else []
        for name, goal in [*named, *((need.stage, need.best.goal) for need in stage.needs if need.best)]:
            if name in stages:
                stages[name].ranked_by = sorted({*(stages[name].ranked_by or ()), goal.metric})


def complaints(stage: Stage, stages: dict[str, Stage], size_texts: list[str]) -> Iterator[tuple[str, str]]:
    """Each with the key that it is about. A trial gets its values only once there is room for it."""
    for need in (need for need in stage.needs if need.stage in stages):
        for name in sorted(_sampled(stage, stages[need.stage]).intersection(need.same)):
            yield "needs", f'"{name}" is sampled, so `same` cannot pair tasks by it. Use `best`, or `same: {TRIAL}`.'
    if stage.search is None:
        return
    if why := why_unavailable(stage.search):
        yield "search", why
    if stage.shards:
        yield "search", "a trial is one task, so it cannot have `shards`. Keep one of them."
    for name in sorted(_sampled(stage).intersection(name for text in size_texts for name in variables_in(text))):
        yield (
            "resources",
            f"${name} is sampled only after a trial has been given its resources. Move it to the `matrix`.",
        )
    for name in sorted(_sampled(stage).intersection(key for each in stage.exclude for key in each)):
        yield "exclude", f'"{name}" is sampled, so its values cannot be left out here. Narrow the `space`.'


def _sampled(*stages: Stage) -> set[str]:
    return {name for stage in stages if stage.search for name in stage.search.names}
