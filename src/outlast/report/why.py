"""A task's story, or the run's, in a few plain lines."""

from __future__ import annotations

import os
import shlex
from collections import Counter

from ..base.records import Json
from ..base.text import duration, plural, some_of
from ..core.state import ACTIVE, FAILED, RUNNING, SKIPPED, SUCCEEDED
from ..protocol.paths import AgentFolder, attempt_name
from ..store.history import Attempt, History
from .plain import status_lines
from .tasks import state_of

_ADVICE = {
    "oom": "Raise `mem` under `resources`, or add `max_mem` to let it grow by itself.",
    "timeout": "Raise `time` under `resources`, or add `max_time` or a `checkpoint`.",
    "hang": "See where it was stuck, above. If it is only quiet, raise `stall`.",
    "bad_output": "Make the script write its `outputs`, or correct their names.",
    "node_lost": "It may be what brings its nodes down; if not, raise `infra_retries`.",
    "node_fault": "It failed this way wherever it ran, so look at the script before the hardware.",
    "transient": "Check the network or service that it depends on, or raise `infra_retries`.",
    "preempted": "Raise the site's `time`, or give the stage a `checkpoint`.",
}
_MOST_ATTEMPTS = 12


def task_story(history: History, task: int, summary: Json, dir_flag: str) -> list[str]:
    ledger, attempts = history.ledger, history.attempts(task)
    name, state = ledger.ids[task], state_of(history, task, summary["state"] == "running")
    lines = [f"{name} {'is ' * (state in ('waiting', 'running'))}{'was ' * (state == 'skipped')}{state}."]
    if len(attempts) > _MOST_ATTEMPTS:
        lines.append(f"  ({len(attempts) - _MOST_ATTEMPTS} earlier attempts are in `outlast status --tasks --json`)")
    for attempt in attempts[-_MOST_ATTEMPTS:]:
        lines += _attempt_lines(history, attempt, is_last=attempt is attempts[-1])
    if state == "failed":
        advice = _ADVICE.get(attempts[-1].cause or "", "Mend the cause that its log shows.")
        if attempts[-1].more.get("resume"):
            advice = "It never showed that it had finished. Check its checkpoint's `signal` and `done`."
        lines.append(f"{advice} Then: outlast retry{dir_flag}")
        lines.append(f"Its whole log: outlast logs {shlex.quote(name)}{dir_flag}")
    elif state in ("waiting", "skipped"):
        lines += _what_holds(history, task, summary)
    return lines


def _attempt_lines(history: History, attempt: Attempt, is_last: bool) -> list[str]:
    where = f"Attempt {attempt.number} on {some_of([log.node for log in history.logs(attempt)], 4)}"
    if attempt.wall is None:
        return [f"{where} has not reported an end."]
    if attempt.cause is None:
        return [f"{where} succeeded in {duration(attempt.wall)}."]
    evidence = attempt.more
    lines = [f"{where} ended after {duration(attempt.wall)} as {attempt.cause}: {evidence['why']}."]
    shown = (evidence.get("tail") or [])[-5:] if is_last else []
    shown = [evidence["line"], *shown] if evidence.get("line") and evidence["line"] not in shown else shown
    lines += [f"  | {line}" for line in shown]
    lines += [f"  {line}" for line in evidence.get("processes", ())]
    report = AgentFolder(history.folder.agent(attempt.agent)).hang_report(attempt_name(attempt.task, attempt.number))
    if os.path.exists(report):
        lines.append(f"  Saved before it was killed: {report}")
    probes = (event for event in history.events if event["t"] == "probe" and event["task"] == attempt.task)
    if evidence.get("refunded"):
        lines.append(f"  {attempt.node} was found to be at fault and set aside, so this attempt was given back.")
    elif not evidence["again"] and any(
        event["node"] == attempt.node and event["at"] >= evidence["at"] for event in probes
    ):
        lines.append(f"  Several tasks failed on {attempt.node}, so it got a free try on another node, to compare.")
    else:
        lines.append(f"  Decision: {evidence['next']}.")
    return lines


def _what_holds(history: History, task: int, summary: Json) -> list[str]:
    ledger, stage = history.ledger, history.ledger.stage_of[task]
    above = [ledger.stages[need.stage] for need in stage.spec.needs]
    whole = [each for need, each in zip(stage.spec.needs, above, strict=True) if not need.same]
    needed = [*history.gates.sources(task), *(member for each in whole for member in each.members)]
    if ledger.state[task] == SKIPPED:
        broken = [ledger.ids[other] for other in needed if ledger.state[other] in (FAILED, SKIPPED)]
        if not broken:
            errors = [each.error["why"] for each in above if each.error]
            return errors or ["Nothing that it needs could run, or no task above has the same parameters."]
        return [f"It needs {some_of(broken)}, which did not succeed. It runs once that has."]
    if ledger.membership[task] != ACTIVE:
        return ["The latest run left it out, by --only, a cancel, or a change to the recipe."]
    if stage.halted:
        return [stage.halted]
    if summary["state"] != "running":
        return ["The run has stopped. Run it again to resume.", *summary["problems"]]
    if unmet := [ledger.ids[other] for other in needed if ledger.state[other] != SUCCEEDED]:
        return [f"It waits for {some_of(unmet)}."]
    if unmerged := [each.spec.name for each in whole if not each.listed or (each.merges and not each.merged)]:
        return [f"It waits for {some_of(unmerged)} to finish."]
    if stage.spec.max_parallel and stage.counts[RUNNING] >= stage.spec.max_parallel:
        return [f"Its stage is at `max_parallel: {stage.spec.max_parallel}`."]
    return [
        f"It waits for room: {ledger.size(task).describe()}.",
        *(f"The run waits for {why}." for why in summary["waiting_for"]),
    ]


def run_story(history: History, summary: Json, dir_flag: str) -> list[str]:
    ledger, session = history.ledger, len(history.sessions)
    first, *rest = status_lines(summary, dir_flag)
    attempts = (attempt for task in range(len(ledger.ids)) for attempt in history.attempts(task))
    causes = Counter(attempt.cause for attempt in attempts if attempt.cause and attempt.session == session)
    lines = [first]
    if causes:
        each = ", ".join(f"{count:,} {cause}" for cause, count in causes.most_common())
        lines.append(f"{plural(causes.total(), 'attempt')} did not succeed: {each}.")
    lost = [event for event in history.events if event["t"] == "gone" and event["at"] >= ledger.began]
    lost = [event for event in lost if event["cause"] in ("node_lost", "preempted") and event["why"] != "it was idle"]
    lines += [f"Lost {history.node_of(event['agent']) or 'a node'}: {event['why']}." for event in lost[-8:]]
    leases = [event for event in history.events if event["t"] == "open" and event["lease"] > ledger.first_lease]
    if takeovers := sum(not ledger.ending or event["at"] < ledger.ending["at"] for event in leases):
        lines.append(f"A new coordinator took over {plural(takeovers, 'time')}.")
    if rest and rest[-1].startswith("Next: `outlast why"):
        rest[-1] = (
            f"Next: `outlast why TASK{dir_flag}` tells one task's story; `outlast retry{dir_flag}` runs what failed."
        )
    return lines + rest
