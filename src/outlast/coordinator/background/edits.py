"""Edits of a live run. Their stages are listed in the background, since that reads users' files."""

from __future__ import annotations

import functools
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from ...base.background import Workers
from ...base.errors import OutlastError
from ...core import events
from ...core.engine import Engine
from ...core.events import Event
from ...core.graph.selection import choose
from ...core.reconcile.proposal import Proposal, Trigger
from ...protocol.plan import Expansion, Plan, Stage
from ...protocol.requests import EditRequest
from ...protocol.steering import RequestAnswered
from ...recipe.expand.tasks import Lister, sizes_of
from ...rundir.folder import RunFolder
from ...shards.surroundings import as_listed
from .expansion import Expander, finished_layouts, make_ready


class _Waiting(NamedTuple):
    """An edit, and its file."""

    path: str
    request: EditRequest


class Edits:
    """Takes them one at a time. Tasks go on starting and ending meanwhile, and the run does not finish."""

    def __init__(
        self, folder: RunFolder, engine: Engine, handle: Callable[[Event], None], workers: Workers, expander: Expander
    ) -> None:
        self._folder, self._engine, self._state = folder, engine, engine.state
        self._handle, self._workers, self._expander = handle, workers, expander
        self._waiting: deque[_Waiting] = deque()
        self._listing: Future[events.EditPlan] | None = None

    @property
    def paths(self) -> list[str]:
        """Of the requests that have been taken, and not yet answered."""
        return [each.path for each in self._waiting]

    def take(self, path: str, request: EditRequest) -> None:
        self._waiting.append(_Waiting(path, request))

    def step(self) -> str | None:
        """The file of the request that has just been answered, if one has."""
        if not self._waiting:
            return None
        request = self._waiting[0].request
        self._listing = self._listing or self._begin(request)
        if not self._listing.done():
            return None
        listing, self._listing, edits = self._listing, None, self._state.edits
        try:
            self._handle(listing.result())
        except (OutlastError, OSError) as error:
            self._handle(events.Record(RequestAnswered(request.id, [str(error)], is_refused=True)))
        if self._state.edits != edits:
            self._expander.follow_edit()
        return self._waiting.popleft().path

    def _begin(self, request: EditRequest) -> Future[events.EditPlan]:
        state, plan = self._state, request.plan
        listable = list(filter(self._may_list, plan.stages))
        lister = Lister(plan.stages, as_listed(state))
        return self._workers.start(
            functools.partial(self._list, request, lister, listable, finished_layouts(state, plan))
        )

    def _may_list(self, spec: Stage) -> bool:
        if not spec.is_late:
            return True
        stage = self._state.stages.get(spec.name)
        if stage is None or not stage.listed or stage.spec.needs != spec.needs or spec.shards_from:
            return False
        return self._engine.dependencies.may_list(stage)

    def _list(
        self, request: EditRequest, lister: Lister, stages: list[Stage], finished: dict[str, int]
    ) -> events.EditPlan:
        plan, listed = request.plan, {}
        self._check_environment(plan)
        choices = choose(plan.stages, plan.only, lister.expand)
        for spec in stages:
            found, choice = lister.expand(spec), choices[spec.name]
            if plan.site.is_remote and choice:  # whose hosts only we have heard from
                self._check_fit(spec, found)
            listed[spec.name] = make_ready(self._folder, found, choice, finished)
        return events.EditPlan(request.id, Proposal(plan, Trigger.EDIT, choices, listed, plan.changed))

    def _check_environment(self, plan: Plan) -> None:
        old, new = (set(each.request.get("from_environment", ())) for each in (self._state.plan, plan))
        if missing := sorted(new - old - os.environ.keys()):
            raise OutlastError(
                f"--now: a live run keeps the environment that it began with, which has no ${missing[0]}. "
                "Leave out --now to start this when it ends, or read that value from a file."
            )

    def _check_fit(self, spec: Stage, found: Expansion) -> None:
        sizes = (size for size in sizes_of(spec, found) if self._state.plan.may_want_gpus or not size.gpus)
        if why := next(filter(None, (self._engine.topology.validate(spec, size) for size in sizes)), None):
            raise OutlastError(why)
