"""How a stage's tasks, as they are named now, meet those that the run already has."""

from __future__ import annotations

import operator
from array import array
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice

from ...base.compact.idlist import IdList
from ...base.compact.spans import from_spans, ranges_of
from ...base.taskid import stage_in
from ...protocol.plan import Filter, Stage, TaskDetails, full_params
from ...protocol.search import Search
from ..graph.index import KnownTasks, TaskIndex
from ..graph.selection import matches
from ..state.records import ACTIVE, FAILED, SUCCEEDED, StageState
from ..state.run import RunState
from . import dropping
from .proposal import Proposal, Trigger


class Listing:
    """Changes nothing. New tasks are given the numbers that they will have, from `first_new` on."""

    def __init__(
        self, state: RunState, stage: StageState, spec: Stage, proposal: Proposal, index: TaskIndex, first_new: int
    ) -> None:
        self._state, self._stage, self._spec, self._index = state, stage, spec, index
        self._trigger, self.found, self.first_new = proposal.trigger, proposal.found[spec.name], first_new
        # Only a program adds tasks often enough for an index of their ids to be worth keeping.
        self._known: Mapping[str, int] = (
            index.by_id(stage) if self._trigger is Trigger.ADD else KnownTasks(state, stage)
        )
        self._new: dict[str, int] | None = None
        self._chosen_set: set[int] | None = None
        self.new_ids: Sequence[str] = ()
        choice = proposal.choices[spec.name]
        self.chosen = self._numbers(choice.ids_in(self.found))  # by this command
        named = self.chosen if choice.whole else self._with_earlier_members()
        if proposal.plan.retry is not None:
            among = self.chosen if self._trigger is Trigger.EDIT else named
            self.chosen = [task for task in among if self._is_retried(task, proposal.plan.retry)]
        self.dropped = self._dropped(named)  # they have left the recipe, but may finish, with these details
        self.members = [*named, *self.dropped] if self.dropped else named
        self.active = self._active()  # the members that are to run
        self.unselected = 0 if self._trigger is Trigger.ADD else len(self.found.ids) - len(named)
        self.changed_details = dict(self._changed_details())
        self.retried = self._retried()  # they get a fresh budget

    def is_new(self, task: int) -> bool:
        return task >= self.first_new

    def is_chosen(self, task: int) -> bool:
        if self._chosen_set is None:  # made only now, since mostly nothing is stale
            self._chosen_set = set(self.chosen)
        return task in self._chosen_set

    def id_of(self, task: int) -> str:
        return self.new_ids[task - self.first_new] if self.is_new(task) else self._state.ids[task]

    def details_of(self, task: int) -> TaskDetails | None:
        """As they will be."""
        return self.changed_details[task] if task in self.changed_details else self._state.details.get(task)

    def params(self, task: int) -> dict[str, str]:
        return full_params(self.id_of(task), self.details_of(task))

    def unfinished(self) -> Iterator[int]:
        """The tasks that are to run in any case."""
        return (task for task in self.active if self.is_new(task) or not self._state.has_result(task))

    def joined(self) -> list[int]:
        """The tasks that the stage did not count so far."""
        membership, were_dropped = self._state.membership, self._stage.dropped | self._stage.were_dropped
        back = (task for task in self.members if task not in self.dropped)
        return [task for task in back if self.is_new(task) or not membership[task] or task in were_dropped]

    def left(self) -> list[int]:
        """The tasks that it no longer counts, as far as other stages may have their results, or are about to."""
        state, stage = self._state, self._stage
        if self._trigger is Trigger.ADD or (not self.dropped and self.members == stage.members):
            return []
        staying = set(self.members).difference(self.dropped) | stage.dropped | stage.were_dropped
        return [task for task in stage.members if task not in staying and state.status[task] == SUCCEEDED]

    def rearranged(self) -> list[int]:
        """The shards of the sets whose `order` has changed."""
        orders = {each["name"]: each.get("order") for each in self.found.shard_sets}
        sets = {
            place
            for place, each in enumerate(self._stage.shard_sets)
            if "order" in each and orders.get(each["name"]) not in (None, each["order"])
        }
        return [task for task in self._stage.members if self._state.details[task]["set"] in sets] if sets else []

    def _numbers(self, ids: Sequence[str]) -> Sequence[int]:
        """Most listings begin with all that the stage has had, and so need no lookups."""
        spans, count = self._stage.known, len(self._known)
        old_ids = chain.from_iterable(self._state.ids.between(span.start, span.stop) for span in ranges_of(spans))
        if count <= len(ids) and all(map(operator.eq, old_ids, ids)):
            self.new_ids = IdList(islice(ids, count, None)) if 0 < count < len(ids) else ids if not count else ()
            return array("I", chain(from_spans(spans), range(self.first_new, self.first_new + len(self.new_ids))))
        self.new_ids = [id_ for id_ in ids if id_ not in self._known]
        return array("I", map(self._number_of, ids))

    def _number_of(self, task_id: str) -> int:
        if task_id in self._known:
            return self._known[task_id]
        if self._new is None:
            self._new = {id_: task for task, id_ in enumerate(self.new_ids, self.first_new)}
        return self._new[task_id]

    def _with_earlier_members(self) -> list[int]:
        """A task that an earlier command chose is still counted."""
        chosen, new = set(self.chosen), set(self.new_ids)
        numbers = (self._number_of(id_) for id_ in self.found.ids if id_ in new or id_ in self._known)
        return [task for task in numbers if task in chosen or self._state.membership[task]]

    def _is_retried(self, task: int, narrowed: Filter) -> bool:
        return self.is_new(task) or is_retried(self._state, self._spec, task, narrowed)

    def _dropped(self, named: Sequence[int]) -> dict[int, TaskDetails]:
        state, stage = self._state, self._stage
        if stage.shard_sets:  # a shard of another layout could never be merged
            return {}
        if self._trigger is Trigger.EDIT:
            gone = (task for task in dropping.dropped_by(state, stage, self.found) if not state.lacks_values(task))
            return {task: dropping.details_to_keep(state, stage, self._spec, task, self.found) for task in gone}
        if self._trigger is Trigger.LISTING:
            running = {task for task in state.assigned if state.stage_of[task] is stage and state.membership[task]}
            return {task: state.details_of(task) for task in sorted(running.difference(named))} if running else {}
        return {}

    def _active(self) -> Sequence[int]:
        if self._trigger is not Trigger.EDIT:
            return [*self.chosen, *self.dropped] if self.dropped else self.chosen
        return [task for task in self.members if self.is_chosen(task) or self._state.membership[task] == ACTIVE]

    def _changed_details(self) -> Iterator[tuple[int, TaskDetails | None]]:
        state, found = self._state, self.found
        for task in self.members if found.details or state.details or self.dropped else ():
            details = (self.dropped[task] if task in self.dropped else found.details.get(self.id_of(task))) or None
            if details and "after" in details and task not in self.dropped:
                details = {**details, "after": list(map(self._needed_number, details["after"]))}
            if self._spec.search and (values := self._values_to_keep(task, self._spec.search)):
                details = {**(details or {}), "sampled": values}
            if details != (None if self.is_new(task) else state.details.get(task)):
                yield task, details

    def _values_to_keep(self, task: int, search: Search) -> dict[str, str] | None:
        """A trial with work keeps those that it was made with, until it starts afresh."""
        values = None if self.is_new(task) else self._state.details_of(task).get("sampled")
        return values if values and (search.holds(values) or self._state.has_work(task)) else None

    def _needed_number(self, task_id: str) -> int:
        name = stage_in(task_id)
        return (
            self._number_of(task_id)
            if name == self._spec.name
            else self._index.by_id(self._state.stages[name])[task_id]
        )

    def _retried(self) -> list[int]:
        """In a live edit, a task that is still within its budget keeps its count of failures."""
        retry_states, assigned = self._state.retry_states, self._state.assigned
        troubled = [task for task in filter(retry_states.__contains__, self.chosen) if task not in assigned]
        if self._trigger is Trigger.ADD:  # a call that was stopped is made if it is asked for again
            troubled += filter(self._state.pruned_by.__contains__, self.chosen)
        return (
            [task for task in troubled if retry_states[task].given_up_after]
            if self._trigger is Trigger.EDIT
            else troubled
        )


def is_retried(state: RunState, spec: Stage, task: int, narrowed: Filter) -> bool:
    """Whether a retry that is narrowed to this filter takes the task. It takes any that may have been skipped."""
    was_skipped = bool(spec.needs) and state.status[task] != FAILED
    return was_skipped or matches(narrowed, spec, state.ids[task], state.details.get(task))
