"""The difference between a run and a plan: what is new, what has left, what is stale, and what follows from each."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from ...base.compact.spans import from_spans
from ...base.errors import OutlastError
from ...protocol.plan import Filter, Need, Stage, TaskDetails, Tasks
from ...protocol.provenance import Change, ChangeKind, Changes, Verdict
from ..graph import pairing
from ..graph.index import TaskIndex
from ..graph.selection import matches
from ..state.records import ACTIVE, FAILED, LISTED, RUNNING, SUCCEEDED, StageState
from ..state.run import RunState
from . import needs, staleness
from .listing import Listing, is_retried
from .needs import Upheaval
from .proposal import Proposal, Trigger

ASKS_ABOVE_SECONDS = 600.0  # of recorded task time, that would be repeated

Judged = dict[int, Changes]


@dataclass
class StageDiff:
    """What becomes of one stage's tasks."""

    spec: Stage
    listing: Listing | None = None  # None if its tasks stay as they are, or are not known yet
    redone: list[int] = field(default_factory=list)  # by --redo, with all that need those
    reopened: list[int] = field(default_factory=list)  # by `retry --rejects`: they go on from their saved rows
    recalled: list[int] = field(default_factory=list)  # they wait at an agent, with the old settings
    verdicts: dict[Verdict, Judged] = field(default_factory=lambda: {verdict: {} for verdict in Verdict})
    in_doubt: list[int] = field(default_factory=list)  # they run again if a failure that they went without is fixed
    seconds: float = 0  # of stale work that runs again

    @property
    def rerun(self) -> Judged:
        return self.verdicts[Verdict.RERUN]


@dataclass
class Diff:
    """Each stage comes after those that it needs."""

    trigger: Trigger
    redo: list[Filter]
    stages: dict[str, StageDiff] = field(default_factory=dict)

    @property
    def seconds(self) -> float:
        return sum(each.seconds for each in self.stages.values())

    @property
    def is_costly(self) -> bool:
        return self.seconds > ASKS_ABOVE_SECONDS


def diff(state: RunState, proposal: Proposal, answer: Verdict = Verdict.RERUN, index: TaskIndex | None = None) -> Diff:
    """`answer` says what becomes of stale work. Changes nothing. Raises OutlastError if the plan cannot be followed."""
    return _Differ(state, proposal, answer, index or TaskIndex(state)).run()


class _Differ:
    """Goes through the stages once, from the top down."""

    def __init__(self, state: RunState, proposal: Proposal, answer: Verdict, index: TaskIndex) -> None:
        self._state, self._proposal, self._answer, self._index = state, proposal, answer, index
        self._trigger, self._diff = proposal.trigger, Diff(proposal.trigger, proposal.plan.redo)
        self._next_number = len(state.ids)
        self._upheavals: dict[str, Upheaval] = {}
        self._busy: dict[str, bool] = {}
        self._changed: dict[StageState, Judged] = {}
        for each in proposal.changed:
            changes = tuple(each.changes)
            for task in from_spans(each.tasks):
                self._changed.setdefault(state.stage_of[task], {})[task] = changes

    def run(self) -> Diff:
        stages = self._stages()
        needed = {need.stage for stage, spec, _ in stages if stage.known for need in spec.needs}
        for stage, spec, is_planned in stages:
            own = self._diff.stages[spec.name] = StageDiff(spec)
            if spec.name in self._proposal.found and self._can_be_listed(spec):
                own.listing = Listing(self._state, stage, spec, self._proposal, self._index, self._next_number)
                self._next_number += len(own.listing.new_ids)
            if stage.known:
                self._judge(stage, own, is_planned)
            if spec.name in needed:
                self._upheavals[spec.name] = self._upheaval(own)
        self._check_pairs()
        return self._diff

    def _stages(self) -> list[tuple[StageState, Stage, bool]]:
        """With the spec of each, and whether the plan has it. One that has left the recipe may come back."""
        state, plan = self._state, self._proposal.plan
        if self._trigger.is_of_the_whole_plan:
            others = state.retired_stages | state.stages
            planned = [(others.pop(spec.name, StageState(spec)), spec, True) for spec in plan.stages]
            return planned + [(each, each.spec, False) for each in sorted(others.values(), key=lambda each: each.place)]
        first = [state.stages[name] for name in self._proposal.choices]
        reached = dict.fromkeys(first)
        while first:
            first = [below for stage in first for below in state.needing(stage) if below not in reached and below.known]
            reached |= dict.fromkeys(first)
        in_order = sorted(reached, key=lambda each: (not state.is_current(each), each.place))
        return [(each, each.spec, state.is_current(each)) for each in in_order]

    def _can_be_listed(self, spec: Stage) -> bool:
        """The files that name a late stage's tasks may change, if what it needs has anything left to do."""
        if not (spec.is_late and self._trigger.is_of_the_whole_plan):
            return True
        if spec.shards_from and not spec.reads_files:
            return self._diff.stages[spec.shards_from].listing is not None
        return not any(self._is_busy(need.stage) for need in spec.needs)

    def _is_busy(self, name: str) -> bool:
        pending, seen = [name], {name}
        while pending:
            own = self._diff.stages[pending.pop()]
            if own.spec.name not in self._busy:
                is_unlisted = own.listing is None and own.spec.is_late
                has_tasks_to_run = own.listing is not None and next(own.listing.unfinished(), None) is not None
                self._busy[own.spec.name] = (
                    is_unlisted or has_tasks_to_run or bool(own.rerun or own.redone or own.reopened)
                )
            if self._busy[own.spec.name]:
                return True
            pending += (above := {need.stage for need in own.spec.needs} - seen)
            seen |= above
        return False

    def _judge(self, stage: StageState, own: StageDiff, is_planned: bool) -> None:
        own.redone = self._redone(stage, own)
        is_chosen, settled = self._chooser(stage, own, is_planned), set(own.redone)
        self._replace_other_work(own, settled)
        found = self._own_changes(stage, own) if is_planned else {}
        for need in own.spec.needs:
            for task in self._affected(stage, need, lambda above, need=need: above.felt_by(need)):  # type: ignore[misc]
                found[task] = (*found.get(task, ()), Change(ChangeKind.NEED, need.stage, self._proposal.plan.session))
        for task in self._in_order(own, found):
            if task not in settled:
                changes = found.get(task, ()) + self._of_single_needs(own, task, settled)
                self._give_verdict(own, task, changes, is_chosen(task))
                settled.update([task] if task in own.rerun else ())
        if self._retries_rejects_of(stage):
            state, only = self._state, self._proposal.plan.retry or {}
            chosen = (task for task in sorted(stage.rejects) if task not in settled and is_chosen(task))
            own.reopened = [task for task in chosen if matches(only, own.spec, state.ids[task], state.details[task])]
        for need in (need for need in own.spec.needs if need.partial):
            own.in_doubt += (
                task for task in self._affected(stage, need, lambda above: above.retried) if task not in settled
            )

    def _retries_rejects_of(self, stage: StageState) -> bool:
        is_asked = self._proposal.plan.retries_rejects and self._trigger in (Trigger.START, Trigger.EDIT)
        return is_asked and bool(stage.rejects)

    def _answer_for(self, task: int, changes: Changes) -> Verdict:
        if staleness.OUTPUT_GONE in changes:  # there is nothing to keep
            return Verdict.RERUN
        # The edit was most likely made for those rows, and only they are to run again.
        is_only_for_rejects = self._retries_rejects_of(self._state.stage_of[task]) and not self._proposal.plan.stale
        has_other_rows = any(each.kind is ChangeKind.NEED for each in changes)
        return Verdict.KEEP if is_only_for_rejects and not has_other_rows else self._answer

    def _affected(self, stage: StageState, need: Need, tasks_in: Callable[[Upheaval], Iterable[int]]) -> list[int]:
        above = self._upheavals.get(need.stage)
        if above is None:
            return []
        return needs.affected(self._state, self._index, stage, need, list(tasks_in(above)), above.listing)

    def _redone(self, stage: StageState, own: StageDiff) -> list[int]:
        state, filters = self._state, self._proposal.plan.redo
        tasks = {task for need in own.spec.needs for task in self._affected(stage, need, lambda above: above.redone)}
        choice = self._proposal.choices.get(own.spec.name)
        if filters and choice and self._trigger in (Trigger.START, Trigger.EDIT):
            tried = (task for task in from_spans(stage.known) if state.attempts[task])
            tasks.update(
                task for task in tried if choice.includes_matching(filters, state.ids[task], self._details(own, task))
            )
        return sorted(tasks)

    def _details(self, own: StageDiff, task: int) -> TaskDetails | None:
        return own.listing.details_of(task) if own.listing else self._state.details.get(task)

    def _chooser(self, stage: StageState, own: StageDiff, is_planned: bool) -> Callable[[int], bool]:
        """Tells whether a task would run now if it had no result."""
        state, choice, narrowed = self._state, self._proposal.choices.get(own.spec.name), self._proposal.plan.retry
        if listing := own.listing:
            return listing.is_chosen
        if not is_planned:
            return lambda task: False
        if choice is None or not self._trigger.is_of_the_whole_plan:
            least = ACTIVE if stage.listed else LISTED
            return lambda task: stage.wanted and state.membership[task] >= least and task not in stage.dropped
        return lambda task: (
            bool(state.membership[task])
            and choice.includes(state.ids[task], state.details.get(task))
            and (narrowed is None or is_retried(state, own.spec, task, narrowed))
        )

    def _replace_other_work(self, own: StageDiff, settled: set[int]) -> None:
        """Raises OutlastError rather than keep shards that could not be merged with new ones."""
        state, listing, spec = self._state, own.listing, own.spec
        for task, details in listing.changed_details.items() if listing else ():
            if task >= len(state.ids) or task in settled or not state.has_work(task):
                continue
            if (change := staleness.other_work(state.details_of(task), details or {})) is None:
                continue
            is_expected = change is staleness.ARGUMENTS or (change is staleness.LAYOUT and spec.shards_may_change)
            if not is_expected and state.membership[task]:
                if self._answer is not Verdict.RERUN and state.status[task] == SUCCEEDED:
                    raise OutlastError(_mixed_shards(spec, state.ids[task], change))
                own.seconds += self._seconds(task)
            own.rerun[task] = (change,)
            settled.add(task)

    def _own_changes(self, stage: StageState, own: StageDiff) -> Judged:
        """What has changed for each task, whatever becomes of other stages. Marked tasks are always in it."""
        state, proposal, name = self._state, self._proposal, own.spec.name
        if self._trigger is Trigger.SUCCESS or not (name in proposal.choices or self._trigger is Trigger.END):
            return {}
        if self._trigger is Trigger.START and proposal.plan.held_open:  # its tasks are judged as they are added
            return {}
        comparison, found = staleness.Comparison(state, own.spec, proposal.plan), dict(self._changed.get(stage, {}))
        if own.listing and self._trigger is Trigger.ADD:
            tasks = [task for task in own.listing.members if task < len(state.ids) and state.has_work(task)]
            marked = [task for task in tasks if task in state.stale or task in state.kept]
        else:
            has_details = state.details or state.own_revisions or (own.listing and own.listing.changed_details)
            may_differ = stage.counts[RUNNING] or (has_details and self._trigger is not Trigger.END)
            is_plain = not may_differ and comparison.finds_nothing_in(stage)
            tasks = [] if is_plain else state.tasks_with_work(stage)
            marked = [task for task in (*state.stale, *state.kept) if state.stage_of[task] is stage]
        for task in tasks:
            if changes := comparison.of_task(task, self._details(own, task)):
                found[task] = changes + found.get(task, ())
        return dict.fromkeys(marked, ()) | found

    def _in_order(self, own: StageDiff, found: Judged) -> Iterable[int]:
        """A program adds each task after those that it needs."""
        if own.listing and self._trigger is Trigger.ADD:
            return [task for task in own.listing.members if task < len(self._state.ids) and self._state.has_work(task)]
        return sorted(found)

    def _of_single_needs(self, own: StageDiff, task: int, rerun: set[int]) -> Changes:
        needed = (self._details(own, task) or {}).get("after") if self._trigger is Trigger.ADD else None
        return needs.of_single_needs(self._state, task, needed, rerun) if needed else ()

    def _give_verdict(self, own: StageDiff, task: int, found: Changes, is_chosen: bool) -> None:
        state = self._state
        marks, kept, running = state.stale.get(task, ()), state.kept.get(task, ()), state.assigned.get(task)
        if running and (running.is_invalidated or running.is_superseded):
            return
        if state.may_have_array_files(task) and not state.has_known_work(task):
            if is_chosen and self._trigger is not Trigger.END:
                self._judge_array_files(own, task, found + marks)
            return
        is_recheck = self._trigger.has_read_the_files and own.spec.name in self._proposal.choices
        remembered = [change for change in kept + marks if change.is_an_event or not is_recheck]
        # Each change of a stage that it needs is news, though it reads like the last.
        accepted = {
            each for each in kept if each not in found or not each.is_an_event or self._trigger is Trigger.SUCCESS
        }
        changes = tuple(dict.fromkeys([*found, *remembered]))
        news = tuple(change for change in changes if change not in accepted)
        answer = self._answer_for(task, news)
        if not news:
            if marks or (kept and not changes):
                own.verdicts[Verdict.KEEP if changes else Verdict.CURRENT][task] = changes
        elif running and running.started is None and not state.has_progress(task):
            own.recalled += [task] if is_chosen else []
        elif not is_chosen or answer is Verdict.MARK:
            own.verdicts[Verdict.MARK][task] = news
        elif answer is Verdict.KEEP:
            own.verdicts[Verdict.KEEP][task] = changes
        else:
            own.rerun[task] = news
            own.seconds += self._seconds(task)

    def _judge_array_files(self, own: StageDiff, task: int, changes: Changes) -> None:
        """It has no work to ask about, and is to run anyway. The verdict is on whether it keeps its array id."""
        kept = self._state.kept.get(task, ())
        news = tuple(change for change in dict.fromkeys(changes) if change.is_an_event or change not in kept)
        if news and self._answer is Verdict.KEEP:
            own.verdicts[Verdict.KEEP][task] = tuple(dict.fromkeys(kept + news))
        elif news:
            own.rerun[task] = news

    def _seconds(self, task: int) -> float:
        state, running = self._state, self._state.assigned.get(task)
        recorded = state.seconds[task] if state.has_result(task) or state.has_progress(task) else 0
        # An attempt of a run that has stopped may have died long ago.
        is_working = running is not None and self._trigger is not Trigger.START
        return recorded + (
            max(0, self._proposal.now - running.started) if is_working and running and running.started else 0
        )

    def _upheaval(self, own: StageDiff) -> Upheaval:
        state, listing = self._state, own.listing
        upheaval = Upheaval(listing, own.redone, [*own.rerun, *own.reopened, *own.recalled])
        if own.spec.name in self._proposal.choices:
            upheaval.succeeded = self._proposal.succeeded
            upheaval.may_be_pruned = bool(upheaval.succeeded) and needs.follows_pruning(state, own.spec)
        if listing:
            upheaval.replaced = [*upheaval.replaced, *listing.joined(), *listing.left()]
            upheaval.rearranged = listing.rearranged()
            upheaval.retried = [task for task in listing.retried if state.status[task] == FAILED]
        return upheaval

    def _check_pairs(self) -> None:
        """Of the stages that are listed now, with those on either side whose tasks are known."""
        state, found = self._state, {name: own.listing.found for name, own in self._diff.stages.items() if own.listing}

        def tasks_of(name: str) -> Tasks | None:
            if name in found:
                return found[name].tasks()
            is_known = self._trigger is Trigger.LISTING and state.stages[name].listed
            return state.tasks_of(state.stages[name]) if is_known else None

        for spec in self._proposal.plan.stages if found and self._trigger is not Trigger.ADD else ():
            for need in (need for need in spec.needs if spec.name in found or need.stage in found):
                below, above = tasks_of(spec.name), tasks_of(need.stage)
                if below is not None and above is not None and (why := pairing.mismatch(spec, need, below, above)):
                    raise OutlastError(why)


def _mixed_shards(spec: Stage, task_id: str, change: Change) -> str:
    return (
        f"{spec.at('shards')}: {change.describe()} since {task_id} succeeded, and old and new shards must not be "
        "mixed. Undo the change, or add --stale rerun."
    )
