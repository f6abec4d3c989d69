"""From a run's state to its summary."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import islice

from ...base.io.records import Json
from ...base.text import hide_exports
from ...protocol.causes import EndKind, NodeState
from ...protocol.facts import REMOVED, AttemptFailed
from ...protocol.summary import Counts, FailureGroup, RecentFailure, RowProgress, StageSummary, Summary
from ..reconcile.wording import marked_lines
from ..scheduling import budget
from ..state.records import FAILED, SUCCEEDED, WAITING, StageState
from ..state.run import RunState
from .conclusion import UNDER_WAY, active_tasks, conclude, count_statuses
from .leaders import winners

MOST_GROUPS = 8
TASKS_NAMED = 3
LARGE_GROUP = 1000  # while the run is live, a larger one is not sifted for tasks that have left the recipe
MOST_SHARDS_COUNTED = 20_000  # for their rows; with more, the count of tasks says as much


def summarise(state: RunState, is_live: bool, tasks: list[int] | None = None) -> Summary:
    """Of the whole run, or of the given tasks."""
    conclusion = UNDER_WAY if is_live else conclude(state, tasks)
    groups, stages, ending = _failure_groups(state, tasks, is_live), state.stages.values(), state.ending
    held = state.assigned.keys() if tasks is None else state.assigned.keys() & tasks
    queued = Counter(
        state.stage_of[task] for task in held if state.membership[task] and not is_running(state, task, is_live)
    )
    shows_the_empty = not state.plan.held_open or len(stages) == 1  # a program may give all its tasks other stages
    stale = stale_by_stage(state, tasks)
    lines = [
        _stage(state, stage, tasks, queued[stage], len(stale.get(stage, ())))
        for stage in stages
        if stage.members or (stage.wanted and shows_the_empty)
    ]
    counts = _as_shown(count_statuses(state, tasks), queued.total())
    counts.unselected = sum(each.counts.unselected for each in lines)
    counts.cancelled = sum(each.counts.cancelled for each in lines)
    counts.stale = sum(each.counts.stale for each in lines)
    problems = [stage.error.why for stage in stages if stage.error]
    problems += [stage.halted for stage in stages if stage.halted]
    if ending and ending.message:
        problems.append(ending.message)
    return Summary(
        name=state.plan.name,
        site=state.plan.site.name,
        session=state.plan.session,
        request=_without_secrets(state.plan.request),
        state=conclusion.state,
        exit_code=conclusion.exit_code,
        exit_code_of_selection=(conclusion if is_live else conclude(state, active_tasks(state))).exit_code,
        began=state.began,
        is_under_way=ending is None and any(stage.listed for stage in stages),
        ended=ending.at if ending and not is_live else None,
        reason=ending.kind if ending else None,
        counts=counts,
        stages=lines,
        quarantined=sorted(node.name for node in state.node_history.in_state(NodeState.QUARANTINED)),
        paused={node.name: node.why for node in state.node_history.out_of_service.values() if node.state.is_paused},
        nodes=len({agent.node for agent in state.agents.values() if agent.up_at is not None}),
        notes=state.notes + stale_notes(state, stale),
        problems=problems,
        failures=groups[:MOST_GROUPS],
        more_failures=sum(group.count for group in groups[MOST_GROUPS:]),
        recent=[_recent(state, failure) for failure in state.recent_failures],
        waiting_for=[],
        quarantined_gpus=sorted(f"{node}:{gpu}" for node, gpus in state.node_history.sick_gpus.items() for gpu in gpus),
        outage=state.plan.site.outage,
        held=is_live and bool(state.holds),
        is_probing=is_live and any(stage.history.is_open for stage in state.failing_stages),
        answers=list(state.answers),
        best=[] if is_live else winners(state, tasks),
        is_out_of_budget=bool(
            ending and ending.kind is EndKind.STOPPED and budget.is_exhausted(state, state.plan.budget, state.seen_at)
        ),
        budget=budget.describe(state, state.seen_at),
    )


def _without_secrets(request: Json) -> Json:
    options = request.get("site_options")
    return request | {"site_options": hide_exports(options)} if options else request


def stale_by_stage(state: RunState, tasks: list[int] | None = None) -> dict[StageState, list[int]]:
    stale: dict[StageState, list[int]] = {}
    for task in state.stale_results(tasks):
        stale.setdefault(state.stage_of[task], []).append(task)
    return stale


def stale_notes(state: RunState, stale: dict[StageState, list[int]]) -> list[str]:
    marks = {stage.spec.name: {task: state.stale[task] for task in tasks} for stage, tasks in stale.items()}
    return [line for name, marked in marks.items() for line in marked_lines(name, marked)]


def is_running(state: RunState, task: int, is_live: bool) -> bool:
    """An assigned task may still be queued at its agent. Only SSH hosts work on when nobody coordinates them."""
    return state.assigned[task].started is not None and (is_live or state.plan.site.is_remote)


def _as_shown(counts: list[int], queued: int) -> Counts:
    waiting, running, succeeded, failed, skipped, pruned = counts
    return Counts(sum(counts), waiting + queued, running - queued, succeeded, failed, skipped, pruned)


def _stage(state: RunState, stage: StageState, tasks: list[int] | None, queued: int, stale: int) -> StageSummary:
    own = None if tasks is None else [task for task in tasks if state.stage_of[task] is stage]
    counts = _as_shown(stage.counts if own is None else count_statuses(state, own), queued)
    members = stage.members if own is None else own
    counts.unselected, counts.stale = stage.unselected if own is None else 0, stale
    if state.ending and state.ending.kind is EndKind.CANCELLED and own is None and not state.plan.only:
        counts.cancelled = stage.counts[WAITING]  # without a look at each of a million
    elif state.ending and state.ending.kind is EndKind.CANCELLED:
        counts.cancelled = sum(map(state.is_cancelled, members))
    elif state.cancelled:
        withdrawn = (task for task in state.cancelled if state.stage_of[task] is stage) if own is None else own
        counts.cancelled = sum(map(state.is_cancelled, withdrawn))
    has_rows = stage.shard_sets and len(members) <= MOST_SHARDS_COUNTED
    rejects = sum(each.count for task, each in stage.rejects.items() if state.membership[task] and stage.listed)
    rows = _rows(state, members) if has_rows else None
    return StageSummary(stage.spec.name, counts, _remark(stage), rows, rejects, _targets_to_check(state, stage))


def _targets_to_check(state: RunState, stage: StageState) -> dict[str, str]:
    """Not those that later stages are at work on, or have removed."""
    if not stage.merged or any(
        below.last_handout > max(stage.merged_at, state.finished_at) for below in state.needing(stage)
    ):
        return {}
    return {target: version for target, version in stage.merged_targets.items() if version != REMOVED}


def _rows(state: RunState, shards: Sequence[int]) -> RowProgress | None:
    done, sizes = 0.0, []
    for task in shards:
        split = state.details_of(task).get("piece")
        sizes.append(size := split.get("rows") if split else None)
        if state.status[task] == SUCCEEDED:
            done += (state.metrics.get(task) or {}).get("rows", 0) if size is None else size
        elif task in state.assigned:
            done += state.assigned[task].rows if size is None else min(state.assigned[task].rows, size)
    total = None if None in sizes else sum(filter(None, sizes))
    return RowProgress(round(done), total) if done or total else None


def _remark(stage: StageState) -> str | None:
    if stage.cut_off and not stage.members:
        return "skipped"
    if not stage.listed and not stage.members:
        return "could not be listed" if stage.error else "not listed yet"
    if stage.halted:
        return "paused"
    if stage.merges and stage.all_succeeded:
        verb = "merged" if stage.has_a_merge else "published"
        return verb if stage.merged else f"not {verb} yet"
    return None


def _failure_groups(state: RunState, tasks: list[int] | None, is_live: bool) -> list[FailureGroup]:
    chosen = None if tasks is None else set(tasks)

    def is_shown(task: int) -> bool:
        return bool(state.membership[task]) and (chosen is None or task in chosen)

    groups = []
    for failures in state.groups.values():
        if not (is_live and len(failures) > LARGE_GROUP):
            failures = {task: failure for task, failure in failures.items() if is_shown(task)}
        if failures:
            groups.append(_group(state, failures))
    return sorted(groups, key=lambda group: -group.count)


def _group(state: RunState, failures: dict[int, AttemptFailed]) -> FailureGroup:
    sample = next(iter(failures.values()))
    found = sample.outcome.diagnosis
    is_out_of_resumes = found.resume and not sample.decision.again  # then its diagnosis names no fault
    return FailureGroup(
        count=len(failures),
        tasks=[state.ids[task] for task in islice(failures, TASKS_NAMED)],
        allowed=state.may_fail(sample.task),
        cause=sample.outcome.cause,
        why=f"{found.why}; {sample.decision.text}" if is_out_of_resumes else found.why,
        node=sample.node,
        tail=sample.outcome.tail,
        next=sample.decision.text,
    )


def _recent(state: RunState, failure: AttemptFailed) -> RecentFailure:
    why, decision = failure.outcome.diagnosis.why, failure.decision.text
    if not failure.decision.again and state.status[failure.task] != FAILED:
        decision = f"it gets another try at no cost, since {failure.node} may be at fault, or the fault may have passed"
    elif not failure.decision.again and not state.ending and failure.evidence.is_blamable:
        decision = f"{decision}. It is tried again only if its node or an outage proves to be at fault"
    return RecentFailure(state.ids[failure.task], failure.attempt, failure.node, why, decision, failure.at)
