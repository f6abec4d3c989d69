"""Stale work, as the user is told of it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ...base.text import duration, plural, some_of
from ...protocol.provenance import ChangeKind, Changes, Verdict
from ..state.run import RunState
from .diff import Diff, Judged, StageDiff
from .staleness import LAYOUT

_MOST_REASONS = 3
# For one task and for several.
_OF_RESULTS = {
    Verdict.RERUN: ("It runs again.", "They run again."),
    Verdict.KEEP: ("It is kept, and marked in `results`.", "They are kept, and marked in `results`."),
}
_OF_PROGRESS = {
    Verdict.RERUN: ("It starts afresh.", "They start afresh."),
    Verdict.KEEP: ("It resumes from that progress.", "They resume from that progress."),
}
_OF_RUNNING = {
    Verdict.RERUN: ("It runs again when it has ended.", "They run again when they have ended."),
    Verdict.KEEP: ("Its result will be kept.", "Their results will be kept."),
}


def reasons(changes: Iterable[Changes]) -> str:
    """Completes "since ..."."""
    found = {change for own in set(changes) for change in own}
    changed = {change.subject for change in found if change.kind is ChangeKind.CHANGED}
    sentences = sorted(
        {each.describe() for each in found if each.kind is not ChangeKind.REWRITTEN or each.subject not in changed}
    )
    if len(sentences) > _MOST_REASONS:
        return f"{', '.join(sentences[:_MOST_REASONS])}, and {plural(len(sentences) - _MOST_REASONS, 'other change')}"
    return " and ".join(filter(None, [", ".join(sentences[:-1]), *sentences[-1:]]))


def lines(state: RunState, diff: Diff, with_outcome: bool = True) -> list[str]:
    """Call it before the diff is applied. The outcome of work that is kept is always told."""
    return [line for own in diff.stages.values() for line in _stage_lines(state, own, with_outcome)]


def question(state: RunState, diff: Diff) -> list[str]:
    return [
        *lines(state, diff, with_outcome=False),
        f"Running that again repeats {duration(diff.seconds)} of task time.",
    ]


def _stage_lines(state: RunState, own: StageDiff, with_outcome: bool) -> Iterator[str]:
    name = own.spec.name
    for verdict in (Verdict.RERUN, Verdict.KEEP):
        judged = {task: changes for task, changes in own.verdicts[verdict].items() if changes != state.kept.get(task)}
        results = {task: changes for task, changes in judged.items() if state.has_result(task)}
        running = {task: changes for task, changes in judged.items() if task in state.assigned}
        progress = {
            task: changes for task, changes in judged.items() if task not in running and state.has_progress(task)
        }
        for tasks, subject, outcomes in (
            (results, _results(len(results)), _OF_RESULTS),
            (running, f"the work of {plural(len(running), 'running task')} is", _OF_RUNNING),
            (progress, f"the saved progress of {plural(len(progress), 'task')} is", _OF_PROGRESS),
        ):
            if tasks:
                outcome = f" {outcomes[verdict][len(tasks) > 1]}" if with_outcome or verdict is Verdict.KEEP else ""
                yield f"{name}: {subject} stale, since {reasons(tasks.values())}.{outcome}"
    if with_outcome and own.spec.search and own.rerun:
        yield f"{name}: a trial that starts afresh is sampled anew."
    if own.spec.search and own.verdicts[Verdict.KEEP]:
        yield f"{name}: trials that are kept although they are stale do not guide the search."
    if own.rerun and own.spec.checkpoint and "OUTLAST_TASK_DIR" not in own.spec.run:
        yield f"{name}: only $OUTLAST_TASK_DIR starts empty. Delete any checkpoints that the tasks keep elsewhere."
    if with_outcome and name in state.stages and own.rerun.keys() & state.stages[name].rejects.keys():
        yield f"{name}: `outlast retry --rejects` would keep its results, and try only the rejected rows."
    has_fixed_shards = own.spec.shards and not own.spec.shards_may_change
    if with_outcome and has_fixed_shards and any(LAYOUT in each for each in own.rerun.values()):
        yield f"{name}: with `incremental: true` in its `shards`, only those whose rows change would run again."
    if own.in_doubt and with_outcome:
        needed = some_of([need.stage for need in own.spec.needs if need.partial])
        yield f"{name}: {plural(len(own.in_doubt), 'task')} will run again if a failed task of {needed} succeeds now."


def marked_lines(name: str, marked: Judged) -> list[str]:
    """For results that stay, and count as stale."""
    lines = [f"{name}: {_results(len(marked))} stale, since {reasons(marked.values())}."]
    rewritten = (
        each.subject for changes in set(marked.values()) for each in changes if each.kind is ChangeKind.REWRITTEN
    )
    if subject := min((each for each in rewritten if not each.endswith((".py", ".sh"))), default=None):
        lines.append(
            f"{name}: if the tasks themselves write {subject}, list what they write under `outputs` or `untracked`."
        )
    return lines


def _results(count: int) -> str:
    return f"{plural(count, 'result')} {'is' if count == 1 else 'are'}"
