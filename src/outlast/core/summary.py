"""The small picture of a run that `status` and the live display show. It can always be rebuilt from the ledger."""

from __future__ import annotations

from collections import Counter
from itertools import islice

from ..base.records import Json
from .ledger import Ledger
from .state import PAUSED, SET_ASIDE, StageState
from .verdict import UNDER_WAY, active_tasks, count_states, counts_by_name, judge

MOST_GROUPS = 8


def summarise(ledger: Ledger, is_live: bool, tasks: list[int] | None = None) -> Json:
    """Of the whole run, or of the given tasks."""
    verdict = UNDER_WAY if is_live else judge(ledger, tasks)
    barred = ledger.tally.barred.values()
    groups = _failure_groups(ledger, tasks, is_live)
    held = ledger.assigned.keys() if tasks is None else ledger.assigned.keys() & tasks
    queued = Counter(
        ledger.stage_of[task] for task in held if ledger.membership[task] and not is_running(ledger, task, is_live)
    )
    problems = [stage.error["why"] for stage in ledger.stages.values() if stage.error]
    problems += [stage.halted for stage in ledger.stages.values() if stage.halted]
    if ledger.ending and ledger.ending["message"]:
        problems.append(ledger.ending["message"])
    return {
        "name": ledger.plan.name,
        "site": ledger.plan.site.name,
        "session": ledger.plan.session,
        "request": ledger.plan.request,
        "state": verdict.state,
        "exit_code": verdict.exit_code,
        "exit_code_of_selection": (verdict if is_live else judge(ledger, active_tasks(ledger))).exit_code,
        "began": ledger.began,
        "is_under_way": ledger.ending is None and any(stage.listed for stage in ledger.stages.values()),
        "ended": ledger.ending["at"] if ledger.ending and not is_live else None,
        "reason": ledger.ending["reason"] if ledger.ending else None,
        "counts": _as_shown(count_states(ledger, tasks), queued.total()),
        "stages": [
            _stage(ledger, stage, tasks, queued[stage])
            for stage in ledger.stages.values()
            if stage.wanted or stage.members
        ],
        "quarantined": sorted(node.name for node in barred if node.state == SET_ASIDE),
        "paused": {node.name: node.why for node in barred if node.state == PAUSED},
        "nodes": len({agent.node for agent in ledger.agents.values() if agent.up_at is not None}),
        "notes": ledger.notes,
        "problems": problems,
        "failures": groups[:MOST_GROUPS],
        "more_failures": sum(group["count"] for group in groups[MOST_GROUPS:]),
        "recent": [_recent(ledger, failure) for failure in ledger.recent_failures],
        "waiting_for": [],
    }


def is_running(ledger: Ledger, task: int, is_live: bool) -> bool:
    """An assigned task may still be queued at its agent. Only SSH hosts work on when nobody coordinates them."""
    return ledger.assigned[task].started is not None and (is_live or ledger.plan.site.backend == "ssh")


def _as_shown(counts: list[int], queued: int) -> dict[str, int]:
    named = counts_by_name(counts)
    return named | {"running": named["running"] - queued, "waiting": named["waiting"] + queued}


def _stage(ledger: Ledger, stage: StageState, tasks: list[int] | None, queued: int) -> Json:
    counts = stage.counts if tasks is None else count_states(ledger, [t for t in tasks if ledger.stage_of[t] is stage])
    remark = None
    if stage.cut_off and not stage.members:
        remark = "skipped"
    elif not stage.listed and not stage.members:
        remark = "could not be listed" if stage.error else "not listed yet"
    elif stage.halted:
        remark = "paused"
    elif stage.merges and stage.all_succeeded:
        remark = "merged" if stage.merged else "not merged yet"
    return {"name": stage.spec.name, "counts": _as_shown(counts, queued), "remark": remark}


def _failure_groups(ledger: Ledger, tasks: list[int] | None, is_live: bool) -> list[Json]:
    chosen = None if tasks is None else set(tasks)
    groups = []
    for members in ledger.groups.values():
        if not (is_live and len(members) > 1000):
            members = {t: None for t in members if ledger.membership[t] and (chosen is None or t in chosen)}
        if members:
            sample = ledger.troubles[next(iter(members))].last
            groups.append(
                {
                    "count": len(members),
                    "tasks": [ledger.ids[task] for task in islice(members, 3)],
                    "allowed": ledger.setting(sample["task"], "allow_failure"),
                    **{key: sample.get(key) for key in ("cause", "why", "node", "tail", "next")},
                }
            )
    return sorted(groups, key=lambda group: -group["count"])


def _recent(ledger: Ledger, failure: Json) -> Json:
    return {
        "id": ledger.ids[failure["task"]],
        **{key: failure[key] for key in ("attempt", "node", "why", "next", "at")},
    }
