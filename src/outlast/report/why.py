"""A task's story, or the run's, in a few plain lines."""

from __future__ import annotations

import itertools
import os
import shlex
import time
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence

from ..base.metrics import is_number, step_of
from ..base.taskid import as_flags, pair
from ..base.text import duration, last_lines, number, plural, some_of
from ..core.graph.selection import is_held
from ..core.reconcile.wording import reasons
from ..core.state.records import ACTIVE, FAILED, PRUNED, RUNNING, SKIPPED, SUCCEEDED, StageState
from ..protocol import facts
from ..protocol.causes import Cause, Reason
from ..protocol.summary import Summary
from ..rundir.paths import attempt_name
from ..store.attempt_files import Log
from ..store.attempts import AttemptRecord
from ..store.history import History
from .plain import status_lines
from .tasks import state_of, times_left

_ADVICE: dict[Cause | None, str] = {
    Cause.OOM: "Raise `mem` under `resources`, or add `max_mem` to let it grow by itself.",
    Cause.TIMEOUT: "Raise `time` under `resources`, or add `max_time` or a `checkpoint`.",
    Cause.HANG: "See where it was stuck, above. If it is only quiet, raise `stall`.",
    Cause.BAD_OUTPUT: "Make the script write its `outputs`, or correct their names.",
    Cause.NODE_LOST: "The task itself may be crashing its nodes; if not, raise `infra_retries`.",
    Cause.NODE_FAULT: "It failed this way wherever it ran, so look at the script before the hardware.",
    Cause.TRANSIENT: "Check the network or service that it depends on, or raise `infra_retries`.",
    Cause.PREEMPTED: "Raise the site's `time`, or give the stage a `checkpoint`.",
}
_ADVICE_FOR_A_BATCH_SCRIPT: dict[Cause | None, str] = {
    Cause.OOM: "Raise its --mem.",
    Cause.TIMEOUT: "Raise its --time.",
    Cause.NODE_LOST: "The task itself may be crashing its nodes.",
    Cause.TRANSIENT: "Check the network or service that it depends on.",
    Cause.PREEMPTED: "Find out what cancels its job.",
}
_NEVER_DONE = "It never showed that it had finished. Check its checkpoint's `signal` and `done`."
_NEVER_DONE_AS_A_SCRIPT = "It never ran to its end. See whether it gets further each time; if so, give it `retries`."
_PREDICATES = {"waiting": "is waiting", "running": "is running", "skipped": "was skipped", "pruned": "was pruned"}
_MOST_ATTEMPTS, _MOST_LOSSES, _TAIL_LINES = 12, 8, 5


def task_story(history: History, task: int, summary: Summary, dir_flag: str) -> list[str]:
    run_state, attempts = history.state, history.attempts(task)
    name, state = run_state.ids[task], state_of(history, task, summary.is_live)
    lines = [f"{name} {'was cancelled' if run_state.is_cancelled(task) else _PREDICATES.get(state, state)}."]
    lines += _as_a_trial(history, task, summary)
    if len(attempts) > _MOST_ATTEMPTS:
        lines.append(f"  ({len(attempts) - _MOST_ATTEMPTS} earlier attempts are in `outlast status --tasks --json`)")
    shown, generation = attempts[-_MOST_ATTEMPTS:], run_state.generation.get(task, 0)
    for attempt in (each for each in shown if each.generation != generation):
        lines += _attempt_lines(history, attempt, is_last=attempt is attempts[-1])
    if attempts and attempts[0].generation != generation:
        lines += _why_afresh(history, task)
    for attempt in (each for each in shown if each.generation == generation):
        lines += _attempt_lines(history, attempt, is_last=attempt is attempts[-1])
    lines += _staleness(history, task, dir_flag)
    lines += _service_log(history, attempts[-1]) if attempts else []
    if state == "failed":
        is_a_script = run_state.spec(task).body.has_own_job
        known = _ADVICE | (_ADVICE_FOR_A_BATCH_SCRIPT if is_a_script else {})
        advice = known.get(attempts[-1].cause, "Fix the cause that its log shows.")
        if attempts[-1].is_to_resume:
            advice = _NEVER_DONE_AS_A_SCRIPT if is_a_script else _NEVER_DONE
        lines.append(f"{advice} Then: outlast retry{dir_flag}")
        lines.append(f"Its whole log: outlast logs {shlex.quote(name)}{dir_flag}")
    elif state in ("waiting", "skipped") or (state == "pruned" and task not in run_state.pruned_by):
        lines += _why_not_started(history, task, summary)
    return lines


def _as_a_trial(history: History, task: int, summary: Summary) -> list[str]:
    """Its values, its time left, and what it was pruned by."""
    state, lines = history.state, []
    if values := state.details_of(task).get("sampled"):
        lines.append(f"Its values: {' '.join(pair(key, value) for key, value in values.items())}")
    if (seconds := times_left(history, summary.is_live).get(task)) is not None:
        lines.append(f"By its `total_steps`, it has about {duration(max(1, seconds))} left.")
    if goal := state.pruned_by.get(task):
        metrics = state.findings_of(task).metrics
        value, step = metrics.get(goal.metric), step_of(metrics)
        how = (
            f"was {number(value)}, behind the other trials'"
            if is_number(value) and value is not None
            else "was not finite"
        )
        lines.append(f"{'At its last report' if step is None else f'At step {number(step)}'}, its {goal.metric} {how}.")
        lines.append(f"It fails nothing. To let it finish, add to `outlast run`: {as_flags('--redo', state.ids[task])}")
    return lines


def _service_log(history: History, attempt: AttemptRecord) -> list[str]:
    """A service that has failed has the end of its log in the attempt's own."""
    log = Log(history.folder.agent(attempt.agent), attempt.found.service, attempt.node, None)
    if not (attempt.found.service and log.path):
        return []
    lines = [line for line in last_lines(log.tail(), _TAIL_LINES) if line not in attempt.tail]
    return [f"Its service's log: {log.path}", *(f"  | {line}" for line in lines)]


def _why_afresh(history: History, task: int) -> list[str]:
    state = history.state
    if task not in state.rerun_for:
        return []
    changes = state.rerun_for[task]
    lines = [
        f"It was started afresh, since {reasons([changes])}."
        if changes
        else "It was started afresh, by --redo or --fresh."
    ]
    old = history.folder.task_dir(state.ids[task], state.generation[task] - 1)
    if state.status[task] != SUCCEEDED and os.path.isdir(old):
        lines.append(f"  Its earlier folder is kept until it has succeeded: {old}")
    return lines


def _staleness(history: History, task: int, dir_flag: str) -> list[str]:
    state, running = history.state, history.state.assigned.get(task)
    work = "result" if state.has_result(task) else "progress"
    if task in state.stale:
        return [f"Its {work} is stale, since {reasons([state.stale[task]])}. `outlast retry{dir_flag}` runs it afresh."]
    if running and running.is_invalidated and state.rerun_for.get(task):
        return [f"It runs again when this attempt has ended, since {reasons([state.rerun_for[task]])}."]
    if task in state.kept:
        return [f"Its {work} was kept by --stale keep, though {reasons([state.kept[task]])}."]
    return []


def _attempt_lines(history: History, attempt: AttemptRecord, is_last: bool) -> list[str]:
    where = f"Attempt {attempt.number} on {some_of([log.node for log in history.logs(attempt)], 4)}"
    if attempt.wall is None:
        return [f"{where} has not reported an end."]
    failure = attempt.failure
    if failure is None:
        return [f"{where} succeeded in {duration(attempt.wall)}."]
    if attempt.cause is Cause.PRUNED:
        return [f"{where} was stopped after {duration(attempt.wall)}."]
    evidence = failure.outcome.diagnosis
    lines = [f"{where} ended after {duration(attempt.wall)} as {attempt.cause}: {evidence.why}."]
    shown = attempt.tail[-_TAIL_LINES:] if is_last or evidence.reason is Reason.SERVICE_LOST else []
    if evidence.line and evidence.line not in shown:
        shown.insert(0, evidence.line)
    lines += [f"  | {line}" for line in shown]
    lines += [f"  {line}" for line in evidence.processes]
    was_stuck = attempt.cause is Cause.HANG or evidence.reason is Reason.UNHEARD
    if is_last and was_stuck and _may_ignore_term(history, attempt):
        lines.append(
            "  If it waits for a child that it sent TERM, or traps TERM, set the checkpoint's `ignore_term: false`."
        )
    report = history.folder.agent(attempt.agent).hang_report(attempt_name(attempt.task, attempt.number))
    if os.path.exists(report):
        lines.append(f"  Saved before it was killed: {report}")
    return [*lines, f"  {_what_followed(history, attempt, failure)}."]


def _what_followed(history: History, attempt: AttemptRecord, failure: facts.AttemptFailed) -> str:
    node, stats = attempt.node, history.state.node_history
    if attempt.is_excused:
        return "Its stage failed this way on every node for a while, so this attempt costs no retry"
    if attempt.is_refunded:
        is_of_a_gpu = node in stats.sick_gpus and node not in stats.out_of_service
        culprit = f"A GPU of {node}" if is_of_a_gpu else node
        return f"{culprit} was found to be at fault and quarantined, so this attempt costs no retry"
    if not failure.decision.again and (probe := _probe_after(history, failure)):
        purpose = "to see whether that had passed" if probe.returns else "on another node, to compare"
        return f"Several tasks failed on {node}, so it got a free try {purpose}"
    return f"Decision: {failure.decision.text}"


def _may_ignore_term(history: History, attempt: AttemptRecord) -> bool:
    state = history.state
    checkpoint, job = state.stage_of[attempt.task].spec.checkpoint, state.jobs[state.agent(attempt.agent).job]
    return checkpoint is not None and checkpoint.get("ignore_term", bool(job.order.preemptible))


def _probe_after(history: History, failure: facts.AttemptFailed) -> facts.ProbeOrdered | None:
    probes = (each for each in history.milestones if isinstance(each, facts.ProbeOrdered) and each.at >= failure.at)
    return next((probe for probe in probes if probe.task == failure.task and probe.node == failure.node), None)


def _why_not_started(history: History, task: int, summary: Summary) -> list[str]:
    run_state, stage = history.state, history.state.stage_of[task]
    above = [run_state.stages[need.stage] for need in stage.spec.needs]
    whole = [each for need, each in zip(stage.spec.needs, above, strict=True) if not need.same]
    sources = history.dependencies.sources(task)
    needed = itertools.chain(sources, *(each.members for each in whole))
    if run_state.status[task] in (SKIPPED, PRUNED):
        return _why_skipped(history, array("I", needed), above)
    if run_state.membership[task] != ACTIVE:
        how = "" if task in run_state.cancelled else "The latest run left it out, by --only or a change to the recipe. "
        return [f"{how}`outlast retry` starts it." if run_state.membership[task] else how.strip()]
    if stage.halted:
        return [stage.halted]
    unmet = _named(history, (other for other in needed if run_state.status[other] not in (SUCCEEDED, PRUNED)))
    waits = [f"It waits for {unmet}."] if unmet else []
    if not summary.is_live:
        return [*waits, "The run has stopped. Run it again to resume.", *summary.problems]
    if is_held(run_state, task):
        return ["It is held. `outlast release` lets it start."]
    if waits:
        return waits
    if unmerged := [each.spec.name for each in whole if not each.listed or (each.merges and not each.merged)]:
        return [f"It waits for {some_of(unmerged)} to finish."]
    if task not in stage.fenced and 0 < (stage.spec.max_parallel or 0) <= stage.counts[RUNNING] + len(stage.fenced):
        return [f"Its stage is at `max_parallel: {stage.spec.max_parallel}`."]
    return _why_ready_but_not_started(history, task, summary)


def _why_skipped(history: History, needed: Sequence[int], above: list[StageState]) -> list[str]:
    state = history.state
    if broken := _named(history, (other for other in needed if state.status[other] in (FAILED, SKIPPED))):
        return [f"It needs {broken}, which did not succeed. It runs once that has."]
    if errors := [each.error.why for each in above if each.error]:
        return errors
    if pruned := _named(history, (other for other in needed if state.status[other] == PRUNED)):
        return [f"It needs {pruned}, which was pruned."]
    return ["Nothing that it needs could run, or none of the tasks that it needs has the same parameters."]


def _named(history: History, tasks: Iterable[int]) -> str:
    return some_of(array("I", tasks), name=history.state.ids.__getitem__)


def _why_ready_but_not_started(history: History, task: int, summary: Summary) -> list[str]:
    run_state, retry_state = history.state, history.state.retry_states.get(task)
    if task in run_state.assigned:
        return [f"It is next in line on {run_state.assigned[task].agents[0].node}."]
    if retry_state and retry_state.fenced_by:
        nodes = some_of(sorted(run_state.agent(name).node for name in retry_state.fenced_by))
        return [f"It waits for proof that its attempt on {nodes} is dead, because of `no_overlap`."]
    if retry_state and (pause := retry_state.not_before - time.time()) > 0:
        if retry_state.resubmitted_by == run_state.attempts[task]:
            return [f"It begins again in {duration(pause)}, as its script asked."]
        return [f"It is tried again in {duration(pause)}, after a pause that grows with each such failure."]
    waits = summary.stage_waits.get(run_state.stage_of[task].spec.name, summary.waiting_for)
    paused = [f"{node} takes no work for now: {why}." for node, why in summary.paused.items()]
    return [
        f"It waits for room: {run_state.size(task).describe()}.",
        *(f"That waits for {why}." for why in waits),
        *paused,
    ]


def run_story(history: History, summary: Summary, dir_flag: str) -> list[str]:
    run_state = history.state
    first, *rest = status_lines(summary, dir_flag, in_why=True)
    causes = Counter(attempt.cause for attempt in history.latest_failures())
    lines = [first]
    if causes:
        each = ", ".join(f"{count:,} {cause}" for cause, count in causes.most_common())
        lines.append(f"{plural(causes.total(), 'attempt')} did not succeed: {each}.")
    recent = [each for each in history.milestones if each.at >= run_state.began]
    lost = [each for each in recent if isinstance(each, facts.AgentGone) and _was_lost(each)]
    for gone in lost[-_MOST_LOSSES:]:
        lines.append(f"Lost {run_state.agent(gone.agent).node or 'a node'}: {gone.departure.why}.")
    ending, leases = run_state.ending, [each for each in history.milestones if isinstance(each, facts.LeaseOpened)]
    if takeovers := sum(each.lease > run_state.first_lease and (not ending or each.at < ending.at) for each in leases):
        lines.append(f"A new coordinator took over {plural(takeovers, 'time')}.")
    return lines + rest


def _was_lost(gone: facts.AgentGone) -> bool:
    return gone.departure.cause in (Cause.NODE_LOST, Cause.PREEMPTED) and gone.departure.reason is not Reason.IDLE
