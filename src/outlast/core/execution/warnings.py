"""Warnings about results that count as successes, and may not be what the user takes them for."""

from __future__ import annotations

from ...base.metrics import CUT_OFF
from ...base.text import plural, printable
from ...protocol.body import BatchScript
from ...protocol.causes import Doubt
from ...protocol.facts import AttemptsSucceeded
from ..decisions import Recorder
from ..state.records import FAILED, SKIPPED, SUCCEEDED, StageState
from ..state.run import RunState

_DOUBTS = {
    Doubt.MANY_FILES.value: (
        "was made by a worker that read more than {} of the project's files",
        "A change in the others is not seen. In a recipe, list their folder under `inputs`.",
    ),
    Doubt.ODD_METRIC.value: (
        'reported a "{}" that is not a finite number',
        "Such a value in $OUTLAST_METRICS is left out of `stats`.",
    ),
    Doubt.UNREAD_METRICS.value: (
        "wrote {} to $OUTLAST_METRICS that could not be read",
        "Each must be a JSON object; a bare nan or inf is not JSON.",
    ),
    Doubt.OTHER_JOB.value: (
        "has submitted {}",
        "The run neither waits for such a job nor checks it. For that, make it a stage with `sbatch` and `needs`.",
    ),
    Doubt.WHOLE_ARRAY.value: (
        "ran `{}` on its array, whose id Slurm does not know",
        "That call failed. For work that follows the whole array, use a stage with `needs`.",
    ),
}


class Warnings:
    """Each is said once for a stage."""

    def __init__(self, out: Recorder) -> None:
        self._out, self._state = out, out.state

    def after_successes(self, fact: AttemptsSucceeded) -> None:
        state = self._state
        for success in fact.successes:
            for doubt, about in success.findings.doubts.items() if success.findings else ():
                finding, advice = _DOUBTS[doubt]
                start = f"{state.stage_of[success.task].spec.name}: "
                if not any(note.startswith(start) and note.endswith(advice) for note in state.notes):
                    self._out.note(f"{start}{state.ids[success.task]} {finding.format(printable(about))}. {advice}")

    def at_the_end(self) -> None:
        state = self._state
        is_a_batch_script = any(
            isinstance(stage.body, BatchScript) and not stage.body.in_a_recipe for stage in state.plan.stages
        )
        if is_a_batch_script and all(job.order.at < state.began for job in state.jobs.values()):
            self._out.note(
                "Nothing ran, since all of it had succeeded before. To repeat it, add --fresh. "
                "To run other work, give it other arguments, --option=--export=ALL,NAME=VALUE, or its own --dir."
            )
        for stage in state.stages.values():
            if stage.shard_sets and (count := _answers_cut_off(state, stage)):
                self._out.note(
                    f"{stage.spec.name}: {plural(count, 'answer')} {'was' if count == 1 else 'were'} cut off at the "
                    "limit on tokens. For whole ones, raise `max_tokens` under `params`, or the server's context."
                )
            if not (stage.counts[SKIPPED] or (stage.cut_off and stage.wanted)):
                continue
            for need in stage.spec.needs:
                above = state.stages[need.stage]
                if above.spec.allow_failure and above.counts[FAILED] and not need.partial:
                    self._out.note(_skipped_behind(stage, above))


def _answers_cut_off(state: RunState, stage: StageState) -> int:
    done = (task for task in stage.members if state.status[task] == SUCCEEDED)
    return round(sum((state.metrics.get(task) or {}).get(CUT_OFF, 0) for task in done))


def _skipped_behind(stage: StageState, above: StageState) -> str:
    part = f"{plural(stage.counts[SKIPPED], 'task')} of " if stage.counts[SUCCEEDED] else ""
    failures = f"{plural(above.counts[FAILED], 'task')} of {above.spec.name} failed, as `allow_failure` allows"
    text = f"Skipped {part}{stage.spec.name}, since {failures}."
    if above.counts[SUCCEEDED] and not stage.spec.shards_from:
        text += " With `partial: true` in its `needs`, it runs on the successes."
    return text
