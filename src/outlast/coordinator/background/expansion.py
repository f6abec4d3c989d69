"""Listing stages' tasks. It reads users' files, and so is done in the background."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Callable
from concurrent.futures import Future

from ...base.background import Workers
from ...base.compact.idlist import IdList
from ...base.errors import OutlastError
from ...base.io.retry import patiently
from ...core import events
from ...core.engine import Engine
from ...core.events import Event
from ...core.graph.selection import Choice, choose
from ...core.reconcile.proposal import Proposal, Trigger
from ...core.reconcile.staleness import Comparison
from ...core.state.records import SUCCEEDED, StageState
from ...core.state.run import RunState
from ...formats.text.textfile import MissingFileError
from ...protocol import facts
from ...protocol.causes import EndKind
from ...protocol.plan import Expansion, Plan, Stage
from ...recipe.expand.tasks import Lister, sizes_of
from ...rundir.folder import RunFolder
from ...shards.split.unpacking import make_copies
from ...shards.surroundings import as_listed

LOOK_AGAIN_SECONDS = 1.0


def finished_layouts(state: RunState, plan: Plan) -> dict[str, int]:
    """Of the shards that have succeeded and are unlikely to run again, by id. Another thread may read it.

    A shard that runs again all the same unpacks its input for itself, which is only slower.
    """
    if plan.redo or plan.changed:
        return {}
    sharded = ((state.stages.get(spec.name), spec) for spec in plan.stages if spec.shards)
    current = (stage for stage, spec in sharded if stage and Comparison(state, spec, plan).finds_nothing_in(stage))
    shards = (task for stage in current if stage.shard_sets for task in stage.members)
    return {state.ids[task]: state.details[task]["layout"] for task in shards if state.status[task] == SUCCEEDED}


def make_ready(folder: RunFolder, found: Expansion, choice: Choice, finished: dict[str, int]) -> Expansion:
    """Unpack the inputs of the shards that may be to run."""
    packed = {id_: each for id_, each in found.details.items() if "piece" in each and each["piece"].get("packed")}
    to_run = (
        each for id_, each in packed.items() if choice.includes(id_, each) and finished.get(id_) != each["layout"]
    )
    make_copies([each["piece"] for each in to_run], folder.cache)
    return dataclasses.replace(found, ids=IdList(found.ids))  # made here, and not on the loop


class Expander:
    """Lists every stage that it can at the start, and each late one once its needs are met."""

    def __init__(
        self, folder: RunFolder, engine: Engine, handle: Callable[[Event], None], workers: Workers, cache_seconds: float
    ) -> None:
        self._folder, self._engine, self._state = folder, engine, engine.state
        self._handle, self._workers, self._cache_seconds = handle, workers, cache_seconds
        self._choices: dict[str, Choice] = {}
        self._late: dict[StageState, Future[Expansion]] = {}
        self._first: Future[Proposal] | None = None
        self._choosing: Future[dict[str, Choice]] | None = None  # anew, after an edit
        self.is_ready = False  # nothing runs until every stage that can be listed at the start has been

    @property
    def is_busy(self) -> bool:
        return not self.is_ready or bool(self._late or self._choosing)

    def follow_edit(self) -> None:
        """What was being listed is of the plan before."""
        plan, self._late = self._state.plan, {}
        lister = Lister(plan.stages, as_listed(self._state))
        self._choosing = self._workers.start(lambda: choose(plan.stages, plan.only, lister.expand, plan.also))

    def prepare(self) -> bool:
        """Whether late stages can be listed."""
        if not self.is_ready:
            self._list_early()
        if self._choosing and self._choosing.done():
            self._take_choices(self._choosing)
        return self.is_ready and not self._choosing

    def step(self, stages: list[StageState]) -> None:
        for stage in dict.fromkeys([*self._late, *stages]):
            if stage.wanted and not stage.listed and not stage.error:
                self._list_late(stage)

    def _take_choices(self, choosing: Future[dict[str, Choice]]) -> None:
        self._choosing = None
        try:
            self._choices = choosing.result()
        except (OutlastError, OSError) as error:
            for name, stage in self._state.stages.items():
                if stage.wanted and not stage.listed:
                    self._handle(events.Record(facts.StageFailed(name, str(error), bad_input=True)))

    def _list_early(self) -> None:
        state, plan = self._state, self._state.plan
        is_start = not any(stage.listed for stage in state.stages.values())  # or we have taken over
        if self._first is None:
            lister = Lister(plan.stages, as_listed(state))
            finished = finished_layouts(state, plan) if is_start else {}
            work = functools.partial(self._expand_early, lister, is_start, finished)
            has_unlisted = any(not stage.listed and not stage.error for stage in state.stages.values())
            self._first = self._workers.start(
                functools.partial(patiently, work, plan.site.outage)
                if has_unlisted
                else lambda: Proposal(plan, Trigger.START)
            )
        if not self._first.done():
            return
        first, self._first = self._first, None  # it can hold a million ids
        try:
            proposal = first.result()
        except OutlastError as error:
            self._handle(events.End(EndKind.REFUSED, str(error)))
            return
        self._choices = proposal.choices
        if is_start:
            self._handle(events.Reconcile(proposal))
            for name, stage in state.stages.items():
                is_retried = plan.retry is not None and stage.members
                if not (stage.listed or self._choices[name] or is_retried or state.ending):
                    self._handle(events.Record(facts.StagePassedOver(name)))
        self.is_ready = not state.ending

    def _expand_early(self, lister: Lister, is_start: bool, finished: dict[str, int]) -> Proposal:
        plan = self._state.plan
        choices = choose(plan.stages, plan.only, lister.expand, plan.also)
        early = (stage for stage in plan.stages if is_start and not stage.is_late)
        found = {
            each.name: make_ready(self._folder, lister.expand(each), choices[each.name], finished) for each in early
        }
        return Proposal(plan, Trigger.START, choices, found, plan.changed)

    def _list_late(self, stage: StageState) -> None:
        state, name = self._state, stage.spec.name
        if stage not in self._late:
            if self._engine.dependencies.may_list(stage):
                lister = Lister.for_late(stage.spec, as_listed(state))
                finished = finished_layouts(state, state.plan) if stage.spec.shards else {}
                work = functools.partial(self._expand_late, stage.spec, lister, finished)
                self._late[stage] = self._workers.start(functools.partial(patiently, work, state.plan.site.outage))
        elif self._late[stage].done():
            try:
                found = self._late.pop(stage).result()
            except OutlastError as error:
                self._handle(events.Record(facts.StageFailed(name, str(error), bad_input=True)))
            else:
                proposal = Proposal(state.plan, Trigger.LISTING, {name: self._choices[name]}, {name: found})
                self._handle(events.Reconcile(proposal))

    def _expand_late(self, stage: Stage, lister: Lister, finished: dict[str, int]) -> Expansion:
        """A file that another node has just written may be hidden from us for a while."""
        deadline, topology = time.monotonic() + self._cache_seconds, self._engine.topology
        while True:
            try:
                found = lister.expand(stage)
            except MissingFileError:
                if time.monotonic() >= deadline:
                    raise
                time.sleep(LOOK_AGAIN_SECONDS)
                continue
            if problems := [why for size in sizes_of(stage, found) if (why := topology.validate(stage, size))]:
                raise OutlastError(*problems)
            return make_ready(self._folder, found, self._choices[stage.name], finished)
