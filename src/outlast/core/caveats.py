"""Warnings about results that count as successes, and may not be what the user takes them for."""

from __future__ import annotations

from collections.abc import Sequence

from ..base.text import plural, printable
from ..protocol.causes import Doubt
from ..protocol.facts import AttemptsSucceeded
from .decisions import Recorder
from .entities import FAILED, RUNNING, SKIPPED, SUCCEEDED, StageState
from .events import Staleness

_DOUBTS = {
    Doubt.OLD_OUTPUT.value: (
        "succeeded without writing {}, which was there before",
        "`outputs` asks only that a file exists. Delete it if it is old; with `inputs`, its task then runs again.",
    ),
    Doubt.ODD_METRIC.value: (
        'reported a "{}" that is not a finite number',
        "Such a value in $OUTLAST_METRICS is left out of `stats`.",
    ),
    Doubt.UNREAD_METRICS.value: (
        "wrote {} to $OUTLAST_METRICS that could not be read",
        "Each must be a JSON object; a bare nan or inf is not JSON.",
    ),
}


class Caveats:
    """Each is said once for a stage."""

    def __init__(self, out: Recorder) -> None:
        self._out, self._state = out, out.state

    def after_successes(self, fact: AttemptsSucceeded) -> None:
        state = self._state
        for success in fact.successes:
            for doubt, about in success.findings.doubts.items() if success.findings else ():
                finding, advice = _DOUBTS.get(doubt, ("", ""))  # a later release's agent may have others
                start = f"{state.stage_of[success.task].spec.name}: "
                if finding and not any(note.startswith(start) and note.endswith(advice) for note in state.notes):
                    self._out.note(f"{start}{state.ids[success.task]} {finding.format(printable(about))}. {advice}")

    def after_listing(self, stage: StageState, active: Sequence[int], stale: Staleness, size_before: int) -> None:
        state, name = self._state, stage.spec.name
        self._warn_of_changed_scripts(stage, active)
        self._warn_of_shrinking(stage, size_before)
        lost = [task for task in stale.lost_outputs if state.status[task] == SUCCEEDED]
        if lost and stage.spec.inputs is None:
            self._out.note(
                f"{name}: the `outputs` of {plural(len(lost), 'task')} that succeeded are gone, such as "
                f"{stale.lost_outputs[lost[0]]}. Those results are kept; with `inputs: []` they run again."
            )
        if stale.out_of_sight:
            self._out.note(
                f"{name}: the `inputs` of {plural(len(stale.out_of_sight), 'task')} are only where they ran, "
                f"so a change in them is not seen. Those results are kept; --redo stage={name} runs them again."
            )

    def at_the_end(self) -> None:
        state = self._state
        is_a_batch_script = any(stage.batch for stage in state.plan.stages)
        if is_a_batch_script and all(job.order.at < state.began for job in state.jobs.values()):
            self._out.note(
                "Nothing ran, since all of it had succeeded before. "
                "Other work needs other arguments, --option=--export=ALL,NAME=VALUE, or its own --dir."
            )
        for stage in state.stages.values():
            if not (stage.counts[SKIPPED] or (stage.cut_off and stage.wanted)):
                continue
            for need in stage.spec.needs:
                above = state.stages[need.stage]
                if above.spec.allow_failure and above.counts[FAILED] and not need.partial:
                    self._out.note(_skipped_behind(stage, above))

    def with_another_script(self, stage: StageState, active: Sequence[int]) -> list[int]:
        """Those that have succeeded, or are still running, with a script that has changed since."""
        state, tasks = self._state, []
        if stage.counts[SUCCEEDED]:
            if not state.details:  # then a million are compared quickly
                active = [task for task in active if state.ran_with[task] != stage.digest]
            tasks = [
                task
                for task in active
                if state.status[task] == SUCCEEDED and state.ran_with[task] != state.digest(task)
            ]
        if stage.counts[RUNNING] and not stage.spec.calls:  # of which thousands may be out at each addition
            running = (task for task, each in state.assigned.items() if state.stage_of[task] is stage and not each.stop)
            tasks += (task for task in running if state.assigned[task].digest != state.digest(task))
        return tasks

    def _keeps_its_result(self, task: int) -> bool:
        """One that only waits at its agent is taken back."""
        running = self._state.assigned.get(task)
        return running is None or (running.started is not None and not running.is_outdated)

    def _warn_of_changed_scripts(self, stage: StageState, active: Sequence[int]) -> None:
        state = self._state
        if tasks := list(filter(self._keeps_its_result, self.with_another_script(stage, active))):
            remedy = "a new `name` or `dir`" if state.plan.held_open else f"--redo stage={stage.spec.name}"
            what = "the script or its row of the table" if stage.spec.table else "the script"
            what = "the function's code, its globals or its environment" if stage.spec.calls else what
            since = "started" if any(task in state.assigned for task in tasks) else "succeeded"
            self._out.note(
                f"{stage.spec.name}: {what} has changed since {plural(len(tasks), 'task')} {since}. "
                f"Those results are kept; {remedy} runs them again."
            )

    def _warn_of_shrinking(self, stage: StageState, size_before: int) -> None:
        name, fewer = stage.spec.name, size_before - len(stage.members)
        if fewer <= 0:
            return
        for below in filter(self._state.is_current, self._state.needing(stage)):
            if below.counts[SUCCEEDED] and any(need.stage == name and not need.same for need in below.spec.needs):
                self._out.note(
                    f"{name} has {plural(fewer, 'task')} fewer than when {below.spec.name} ran. "
                    f"That result is kept; --redo stage={below.spec.name} runs it again."
                )


def _skipped_behind(stage: StageState, above: StageState) -> str:
    part = f"{plural(stage.counts[SKIPPED], 'task')} of " if stage.counts[SUCCEEDED] else ""
    failures = f"{plural(above.counts[FAILED], 'task')} of {above.spec.name} failed, as `allow_failure` allows"
    text = f"Skipped {part}{stage.spec.name}, since {failures}."
    if above.counts[SUCCEEDED] and not stage.spec.shards_from:
        text += " With `partial: true` in its `needs`, it runs on the successes."
    return text
