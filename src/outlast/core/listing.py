"""Running again: how a stage's tasks, as the recipe names them now, meet what the run already holds."""

from __future__ import annotations

from collections.abc import Callable

from ..base.errors import OutlastError
from ..base.records import Json
from ..base.text import plural
from ..protocol.plan import Expansion, Need
from .ledger import Ledger
from .selection import Choice, matches
from .state import FAILED, RUNNING, SUCCEEDED, StageState, from_spans, to_spans


class Listing:
    def __init__(self, ledger: Ledger, record: Callable[[Json], None], void: Callable[[int], None]) -> None:
        self._ledger = ledger
        self._record = record
        self._void = void
        self._reran: set[int] = set()

    def list_stage(self, stage: StageState, found: Expansion, choice: Choice, adds: bool = False) -> None:
        """Raises OutlastError, having changed nothing, if old shards would be mixed with new."""
        ledger, plan = self._ledger, self._ledger.plan
        known = {ledger.ids[task]: task for task in from_spans(stage.known)}
        redone = self._chosen_for_redo(choice, found, known)
        redone += self._with_changed_layout(stage, found, known, set(redone))

        chosen = (
            found.ids if choice.whole else [id_ for id_ in found.ids if choice.includes(id_, found.details.get(id_))]
        )
        new_ids = [id_ for id_ in chosen if id_ not in known] if known else chosen
        first_new = len(ledger.ids)
        if new_ids:
            self._record({"t": "tasks", "stage": stage.spec.name, "ids": new_ids})
            known.update(zip(new_ids, range(first_new, len(ledger.ids)), strict=True))
        active = members = [known[id_] for id_ in chosen]
        if not choice.whole:
            kept = set(active)
            members = [known[id_] for id_ in found.ids if id_ in known]
            members = [task for task in members if task in kept or ledger.membership[task]]
        if plan.retry is not None:
            active = [task for task in members if task >= first_new or self._is_retried(stage, task, plan.retry)]

        joined = [task for task in members if not ledger.membership[task]] if self._is_needed(stage) else []
        size_before = 0 if adds else len(stage.members)
        member_spans = to_spans(members)
        self._record(
            {
                "t": "listed",
                "stage": stage.spec.name,
                "adds": adds,
                "members": member_spans,
                "active": member_spans if active is members else to_spans(active),
                "details": self._changed_details(found, known, members),
                "shard_sets": found.shard_sets,
            }
        )
        for task in [task for task in ledger.assigned if not ledger.membership[task]]:
            self._void(task)
        self._reset(redone + self._after_rerun(stage, active), afresh=True)
        self._reset([task for task in active if task in ledger.troubles and task not in ledger.assigned], afresh=False)
        if self._is_needed(stage):
            self._outdate_below(stage, joined + redone + [task for task in active if ledger.state[task] != SUCCEEDED])
        self._warn_of_changed_scripts(stage, active)
        self._warn_of_shrinking(stage, size_before)

    def _warn_of_shrinking(self, stage: StageState, size_before: int) -> None:
        name, fewer = stage.spec.name, size_before - len(stage.members)
        for below in self._ledger.stages.values() if fewer > 0 else ():
            if Need(name) in below.spec.needs and below.counts[SUCCEEDED]:
                text = (
                    f"{name} has {plural(fewer, 'task')} fewer than when {below.spec.name} ran. "
                    f"That result is kept; --redo stage={below.spec.name} runs it again."
                )
                self._record({"t": "note", "text": text})

    def _is_needed(self, stage: StageState) -> bool:
        below = self._ledger.every_stage()
        return any(need.stage == stage.spec.name for other in below if other.known for need in other.spec.needs)

    def _is_retried(self, stage: StageState, task: int, narrowed: dict[str, list[str]]) -> bool:
        was_skipped = bool(stage.spec.needs) and self._ledger.state[task] != FAILED
        return was_skipped or matches(narrowed, stage.spec, self._ledger.ids[task], self._ledger.details.get(task))

    def redo_before_listing(self, stage: StageState, choice: Choice) -> None:
        """For a late stage, so that --redo holds even if the run ends before the stage is listed."""
        ledger = self._ledger
        known = {ledger.ids[task]: task for task in from_spans(stage.known)} if ledger.plan.redo else {}
        details = {id_: ledger.details[task] for id_, task in known.items() if task in ledger.details}
        redone = self._chosen_for_redo(choice, Expansion(list(known), details), known)
        self._reset(redone, afresh=True)
        self._outdate_below(stage, redone)

    def _chosen_for_redo(self, choice: Choice, found: Expansion, known: dict[str, int]) -> list[int]:
        filters = self._ledger.plan.redo
        return [
            known[id_]
            for id_ in (found.ids if filters else ())
            if id_ in known
            and choice.includes(id_, found.details.get(id_))
            and any(matches(wanted, choice.stage, id_, found.details.get(id_)) for wanted in filters)
        ]

    def _with_changed_layout(
        self, stage: StageState, found: Expansion, known: dict[str, int], redone: set[int]
    ) -> list[int]:
        ledger, changed = self._ledger, []
        for id_ in found.ids if stage.spec.shards or stage.shard_sets else ():
            task = known.get(id_)
            if task is None or task in redone:
                continue
            if ledger.details.get(task, {}).get("layout") == found.details.get(id_, {}).get("layout"):
                continue
            if ledger.membership[task] and ledger.state[task] == SUCCEEDED:
                raise OutlastError(
                    f"{stage.spec.at('shards')}: the shards or their input have changed since {id_} succeeded, and "
                    f"old and new shards must not be mixed. Undo the change, or add --redo stage={stage.spec.name}."
                )
            changed.append(task)
        return changed

    def _changed_details(self, found: Expansion, known: dict[str, int], members: list[int]) -> list[object]:
        ledger, changes = self._ledger, list[object]()
        for task in members if found.details or ledger.details else ():
            details = found.details.get(ledger.ids[task])
            if details and "after" in details:
                details = {**details, "after": [known[id_] for id_ in details["after"]]}
            if details != ledger.details.get(task):
                changes.append([task, details])
        return changes

    def _after_rerun(self, stage: StageState, active: list[int]) -> list[int]:
        """Of tasks that name their needs one by one, those whose result a need's new run outdates."""
        ledger, outdated = self._ledger, []
        for task in active if ledger.plan.held_open else ():
            is_outdated = not self._reran.isdisjoint(ledger.details.get(task, {}).get("after", ()))
            if is_outdated and ledger.state[task] == SUCCEEDED and task not in self._reran:
                outdated.append(task)
            if is_outdated or ledger.state[task] != SUCCEEDED:
                self._reran.add(task)
        return outdated

    def _reset(self, tasks: list[int], afresh: bool) -> None:
        tasks = [task for task in tasks if self._ledger.attempts[task]]
        for task in tasks:
            if self._ledger.state[task] == RUNNING:
                self._void(task)
        if tasks:
            self._record({"t": "reset", "tasks": to_spans(tasks), "afresh": afresh})

    def _outdate_below(self, stage: StageState, changed: list[int]) -> None:
        ledger = self._ledger
        changes = {stage.spec.name: changed}
        for below in ledger.every_stage():
            outdated: set[int] = set()
            for need in below.spec.needs:
                if not (above := changes.get(need.stage)):
                    continue
                tasks = from_spans(below.known)
                if need.same:
                    keys = {tuple(map(ledger.params(task).get, need.same)) for task in above}
                    tasks = (task for task in tasks if tuple(map(ledger.params(task).get, need.same)) in keys)
                outdated.update(tasks)
            if outdated:
                changes[below.spec.name] = sorted(outdated)
                self._reset(changes[below.spec.name], afresh=True)

    def _warn_of_changed_scripts(self, stage: StageState, active: list[int]) -> None:
        ledger = self._ledger
        if not stage.counts[SUCCEEDED]:
            return
        suspects = active if ledger.details else [task for task in active if ledger.ran_with[task] != stage.digest]
        count = sum(
            ledger.state[task] == SUCCEEDED and ledger.ran_with[task] != ledger.digest(task) for task in suspects
        )
        if count:
            remedy = "a new `name` or `dir`" if ledger.plan.held_open else f"--redo stage={stage.spec.name}"
            text = (
                f"{stage.spec.name}: the script{' or its row of the table' * bool(stage.spec.table)} has changed "
                f"since {plural(count, 'task')} succeeded. "
                f"Those results are kept; {remedy} runs them again."
            )
            self._record({"t": "note", "text": text})
