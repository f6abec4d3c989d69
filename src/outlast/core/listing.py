"""Running again, and editing: how a stage's tasks, as they are named now, meet what the run already holds."""

from __future__ import annotations

import dataclasses
import operator
from array import array
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice

from ..base.errors import OutlastError
from ..base.idlist import IdList
from ..base.spans import from_spans, ranges_of, to_spans
from ..base.taskid import stage_in
from ..protocol import facts
from ..protocol.plan import Expansion, Filter, Stage, TaskDetails, Tasks
from ..protocol.steering import AttemptsOutdated, TasksDropped
from . import pairing
from .attempts import Attempts
from .caveats import Caveats
from .decisions import Recorder
from .entities import ACTIVE, FAILED, SUCCEEDED, StageState
from .events import Listed, Staleness
from .index import KnownTasks, TaskIndex
from .outdating import Change, Outdating
from .selection import Choice, matches

Known = Mapping[str, int]  # a stage's task numbers, by id


def with_details(found: Expansion, more: dict[str, TaskDetails]) -> Expansion:
    return dataclasses.replace(found, details=found.details | more) if more else found


class Listing:
    """Numbers new tasks, keeps the results of known ones, and resets those whose results no longer hold."""

    def __init__(self, out: Recorder, index: TaskIndex, attempts: Attempts) -> None:
        self._out, self._state = out, out.state
        self._index, self._attempts = index, attempts
        self.outdating = Outdating(out, index, attempts)
        self._caveats = Caveats(out)

    def list_stage(self, stage: StageState, found: Expansion, choice: Choice, stale: Staleness) -> None:
        """Raises OutlastError, having changed nothing, if old shards would be mixed with new."""
        state, known = self._state, self._known(stage)
        self._check_pairs(stage, found)
        for warning in found.warnings if stage.spec.is_late else ():  # `run` has shown those of other stages
            self._out.note(warning)
        redone = self._to_run_again(stage, found, known, stale, self._chosen_for_redo(choice, found, known))
        chosen = choice.ids_in(found)
        first_new, size_before = len(state.ids), len(stage.members)
        active = members = self._numbers(stage, chosen, known)
        if not choice.whole:
            kept = set(active)
            members = [known[id_] for id_ in found.ids if id_ in known]
            members = [task for task in members if task in kept or state.membership[task]]
        if (narrowed := state.plan.retry) is not None:
            active = [task for task in members if task >= first_new or self._is_retried(stage, task, narrowed)]
        dropped = self._running_but_gone(stage, members) if state.edits else []
        if dropped:
            found = with_details(found, {state.ids[task]: state.details_of(task) for task in dropped})
            members, active = [*members, *dropped], [*active, *dropped]
        self._enlist(stage, found, known, members, active, redone, adds=False)
        if dropped or stage.dropped:
            self._out.record(TasksDropped(stage.spec.name, to_spans(dropped)))
        self._caveats.after_listing(stage, active, stale, size_before)

    def relist(self, stage: StageState, listed: Listed, dropped: dict[int, TaskDetails], retry: Filter | None) -> None:
        """For an edit. What was to run still is, and the `dropped` members stay, with those details."""
        state, known, (found, choice, stale) = self._state, self._known(stage), listed
        redone = self._to_run_again(stage, found, known, stale)
        ids = choice.ids_in(found)
        first_new, size_before = len(state.ids), len(stage.members)
        chosen = self._numbers(stage, ids, known)
        if retry:
            chosen = [task for task in chosen if task >= first_new or self._is_retried(stage, task, retry)]
        is_chosen = set(chosen)
        named = (known[id_] for id_ in found.ids if id_ in known)
        members = [task for task in named if task in is_chosen or state.membership[task]] + list(dropped)
        active = [task for task in members if task in is_chosen or state.membership[task] == ACTIVE]
        if given_up := [task for task in chosen if self._is_given_up(task)]:
            self._out.record(facts.TasksReset(to_spans(given_up), afresh=False, mended=True))
        found = with_details(found, {state.ids[task]: details for task, details in dropped.items() if details})
        self._enlist(stage, found, known, members, active, redone, adds=False, is_edit=True)
        if dropped or stage.dropped:
            self._out.record(TasksDropped(stage.spec.name, to_spans(list(dropped))))
        for task, digest in stale.touched.items():
            if task in state.assigned:
                self._out.record(AttemptsOutdated(to_spans([task]), unless_inputs=digest))
        self._caveats.after_listing(stage, chosen, stale, size_before)

    def redo(self, stage: StageState, tasks: list[int]) -> None:
        """Those that are running are stopped, and so are those that need them."""
        self.outdating.reset(tasks, afresh=True, must_stop=True)
        self.outdating.outdate_below(stage, Change(undone=tasks), must_stop=True)

    def _to_run_again(
        self, stage: StageState, found: Expansion, known: Known, stale: Staleness, by_request: Sequence[int] = ()
    ) -> list[int]:
        """Those that `--redo` names, and those whose files, image or shard layout have changed. Each comes once."""
        tasks = [*by_request, *(task for task in stale.tasks if self._state.status[task] == SUCCEEDED)]
        if stage.spec.is_megatron:
            tasks += self._with_another_image(found, known)
        tasks += self.with_changed_layout(stage.spec, found, known, set(tasks))
        return list(dict.fromkeys(tasks))

    def _is_given_up(self, task: int) -> bool:
        """Whether its budget ran out, even if it now waits for a free try on another node."""
        trouble = self._state.troubles.get(task)
        return trouble is not None and trouble.given_up_after is not None and task not in self._state.assigned

    def _running_but_gone(self, stage: StageState, members: Sequence[int]) -> list[int]:
        state, kept = self._state, set(members)
        running = (task for task in state.assigned if state.stage_of[task] is stage and state.membership[task])
        return [] if stage.shard_sets else [task for task in running if task not in kept]

    def add(self, name: str, tasks: dict[str, TaskDetails], like: str) -> None:
        """For a program's tasks. A stage that is new gets the spec of the one that it is `like`."""
        state = self._state
        if name not in state.stages:
            self._out.record(facts.StageAdded(dataclasses.replace(state.stages[like].spec, name=name)))
        stage = state.stages[name]
        known, found = self._index.by_id(stage), Expansion(list(tasks), tasks, stage.shard_sets)
        with_other_arguments = [
            known[id_]
            for id_, details in tasks.items()
            if id_ in known and state.details_of(known[id_]).get("given") != details.get("given")
        ]
        self._name(stage, [id_ for id_ in tasks if id_ not in known])
        known = self._index.by_id(stage)
        added = [known[id_] for id_ in tasks]
        self._enlist(stage, found, known, added, added, with_other_arguments, adds=True)
        self._caveats.after_listing(stage, added, Staleness(), size_before=0)

    def after_successes(self, fact: facts.AttemptsSucceeded) -> None:
        """Warn of doubtful results, and outdate what has run on `partial` results that lacked these."""
        stage = self._state.stage_of[fact.successes[0].task]
        self._caveats.after_successes(fact)
        if self.outdating.has_partial_results_below(stage):
            self.outdating.outdate_below(
                stage, Change(succeeded=[each.task for each in fact.successes]), is_incremental=True
            )

    def revise(self, spec: Stage) -> None:
        stage = self._state.stages.get(spec.name)
        if stage is None or stage.spec.needs != spec.needs:
            raise OutlastError(f"{spec.at('needs')}: a live run's stages and their `needs` cannot change.")
        self._out.record(facts.StageRevised(spec))

    def defer(self, stage: StageState, choice: Choice) -> None:
        """For a late stage, so that --redo holds even if the run ends before the stage is listed."""
        state = self._state
        if not choice and not (state.plan.retry is not None and stage.members):
            self._out.record(facts.StagePassedOver(stage.spec.name))
        elif state.plan.redo:
            known = self._known(stage)
            details = {id_: state.details[task] for id_, task in known.items() if task in state.details}
            redone = self._chosen_for_redo(choice, Expansion(list(known), details), known)
            self.redo(stage, redone)

    def _known(self, stage: StageState) -> Known:
        """Not the index's, which would be kept for the rest of the run."""
        return KnownTasks(self._state, stage)

    def _numbers(self, stage: StageState, ids: Sequence[str], known: Known) -> Sequence[int]:
        """New ids are named first. Most listings begin with all that the stage has had, and so need no lookups."""
        old_ids = chain.from_iterable(self._state.ids.between(span.start, span.stop) for span in ranges_of(stage.known))
        if len(known) <= len(ids) and all(map(operator.eq, old_ids, ids)):
            self._name(stage, islice(ids, len(known), None) if len(known) < len(ids) else ())
            return array("I", from_spans(stage.known))
        self._name(stage, [id_ for id_ in ids if id_ not in known])
        return array("I", map(known.__getitem__, ids))

    def _name(self, stage: StageState, ids: Iterable[str]) -> None:
        remaining = iter(ids)
        while part := IdList(islice(remaining, facts.NAMED_AT_ONCE)):
            self._out.record(facts.TasksNamed(stage.spec.name, part))

    def _enlist(
        self,
        stage: StageState,
        found: Expansion,
        known: Known,
        members: Sequence[int],
        active: Sequence[int],
        redone: list[int],
        adds: bool,
        is_edit: bool = False,
    ) -> None:
        """Record the listing, reset the `redone` tasks, and outdate what follows in the stages that need this one.

        `active` are the members that are to run. With `adds` they join the stage's members, and else replace them.
        """
        state, outdating = self._state, self.outdating
        is_needed = outdating.is_needed(stage)
        joined = [task for task in members if not state.membership[task]] if is_needed else []
        under_way = {task for task in active if state.membership[task] == ACTIVE} if is_edit and is_needed else set()
        rearranged = self._rearranged(stage, found) if is_needed else []
        spans = to_spans(members)
        active_spans = spans if active is members else to_spans(active)
        details = self._changed_details(stage, found, known, members)
        unselected = 0 if adds else self._unselected(found, known, members)
        name = stage.spec.name
        self._out.record(facts.StageListed(name, spans, active_spans, details, found.shard_sets, adds, unselected))
        if not adds:
            self._attempts.void_unlisted()
        if stage.spec.inputs is not None:
            redone = list(dict.fromkeys(redone + self._caveats.with_another_script(stage, stage.members)))
        outdating.reset(redone + outdating.after_rerun(active), afresh=True)
        if not is_edit:
            troubled = [task for task in filter(state.troubles.__contains__, active) if task not in state.assigned]
            outdating.reset(troubled, afresh=False)
        if is_needed:
            to_run = [task for task in active if state.status[task] != SUCCEEDED and task not in under_way]
            regained = [task for task in joined if state.status[task] == SUCCEEDED]
            change = Change(undone=regained + redone, to_run=joined + to_run, rearranged=rearranged)
            outdating.outdate_below(stage, change, is_incremental=adds)

    def _unselected(self, found: Expansion, known: Known, members: Sequence[int]) -> int:
        if not self._state.edits:
            return len(found.ids) - len(members)
        listed = set(members)  # of which some may have been dropped
        return sum(known.get(id_) not in listed for id_ in found.ids)

    def _rearranged(self, stage: StageState, found: Expansion) -> list[int]:
        """The shards of the sets whose `order` has changed."""
        orders = {each["name"]: each.get("order") for each in found.shard_sets}
        sets = {
            place
            for place, each in enumerate(stage.shard_sets)
            if "order" in each and orders.get(each["name"]) not in (None, each["order"])
        }
        return [task for task in stage.members if self._state.details[task]["set"] in sets] if sets else []

    def _check_pairs(self, stage: StageState, found: Expansion) -> None:
        """With the stages on either side of it that have been listed."""
        state = self._state

        def tasks_of(side: StageState) -> Tasks:
            return found.tasks() if side is stage else state.tasks_of(side)

        for below in filter(state.is_current, [stage, *state.needing(stage)]):
            for need in below.spec.needs:
                sides = below, state.stages[need.stage]
                are_known = stage in sides and all(side is stage or side.listed for side in sides)
                if are_known and (why := pairing.mismatch(below.spec, need, *map(tasks_of, sides))):
                    raise OutlastError(why)

    def _is_retried(self, stage: StageState, task: int, narrowed: Filter) -> bool:
        """Whether a retry that is narrowed to this filter takes the task. It takes any that may have been skipped."""
        state = self._state
        was_skipped = bool(stage.spec.needs) and state.status[task] != FAILED
        return was_skipped or matches(narrowed, stage.spec, state.ids[task], state.details.get(task))

    def _chosen_for_redo(self, choice: Choice, found: Expansion, known: Known) -> list[int]:
        filters = self._state.plan.redo
        if not filters:
            return []
        ids = (id_ for id_ in found.ids if id_ in known)
        return [known[id_] for id_ in ids if choice.includes_matching(filters, id_, found.details.get(id_))]

    def _with_another_image(self, found: Expansion, known: Known) -> list[int]:
        """A workload's image is part of what it tests."""
        return [
            known[id_]
            for id_, details in found.details.items()
            if id_ in known
            and self._state.details_of(known[id_]).get("workload", {}).get("image") != details["workload"]["image"]
        ]

    def with_changed_layout(self, spec: Stage, found: Expansion, known: Known, redone: set[int]) -> list[int]:
        """Raises OutlastError if old shards would be mixed with new."""
        state, changed = self._state, list[int]()
        if not (spec.shards or (spec.name in state.stages and state.stages[spec.name].shard_sets)):
            return changed
        for id_ in found.ids:
            task = known.get(id_)
            if task is None or task in redone:
                continue
            if state.details_of(task).get("layout") == found.details.get(id_, {}).get("layout"):
                continue
            if state.membership[task] and state.status[task] == SUCCEEDED and not spec.shards_may_change:
                raise OutlastError(_mixed_shards(spec, id_, found.details.get(id_, {})))
            changed.append(task)
        return changed

    def _number_of(self, task_id: str) -> int:
        return self._index.by_id(self._state.stages[stage_in(task_id)])[task_id]

    def _changed_details(
        self, stage: StageState, found: Expansion, known: Known, members: Sequence[int]
    ) -> list[facts.DetailsChange]:
        state = self._state
        if not (found.details or state.details):
            return []
        changes = []
        for task in members:
            details, old = found.details.get(state.ids[task]) or None, state.details.get(task)
            if details and "after" in details:
                details = {**details, "after": [self._number_of(id_) for id_ in details["after"]]}
            if details != old:
                changes.append(facts.DetailsChange(task, details))
                if old and old.get("params") != (details or {}).get("params"):
                    self._index.forget_values(stage)
        return changes


def _mixed_shards(spec: Stage, task_id: str, details: TaskDetails) -> str:
    text = (
        f"{spec.at('shards')}: the shards or their input have changed since {task_id} succeeded, and "
        f"old and new shards must not be mixed. Undo the change, or add --redo stage={spec.name}."
    )
    if "piece" in details:
        text += " With `incremental: true` from then on, only the shards that change run again."
    return text
