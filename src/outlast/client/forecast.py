"""What running a plan would keep of a run folder, worked out by the core itself on a copy of the run's state."""

from __future__ import annotations

import os
import time
from collections import Counter
from typing import NamedTuple

from ..base.errors import OutlastError
from ..core import events
from ..core.engine import Engine
from ..core.entities import ACTIVE, SUCCEEDED, StageState
from ..core.selection import choose
from ..core.topology import Topology
from ..protocol.folder import RunFolder
from ..protocol.plan import Expansion
from ..recipe.lister import Lister
from ..shards.surroundings import as_listed
from ..store.freshness import Freshness
from ..store.replay import replay
from .prepare import Prepared


class Tally(NamedTuple):
    """A stage's chosen tasks. These fields are in `plan --json`."""

    done: int
    stale: int  # they have succeeded, and would run again
    left: int | None  # None if its tasks are not known yet


class Forecast(NamedTuple):
    """For each stage, and what `run` would say."""

    tallies: dict[str, Tally]
    notes: list[str]


def forecast(prepared: Prepared) -> Forecast:
    plan = prepared.plan
    if not os.path.exists(RunFolder(prepared.folder).marker):
        tallies = {name: Tally(0, 0, len(found.ids)) for name, found in prepared.chosen.items()}
        return Forecast(tallies | {stage.name: Tally(0, 0, None) for stage in prepared.late}, [])
    folder = RunFolder.open(prepared.folder)
    state, now = replay(folder), events.Moment(time.time(), 0)
    before, engine = bytes(state.status), Engine(state, Topology())
    engine.handle(events.Begin(plan), now)
    choices = choose(plan.stages, plan.only, lambda stage: prepared.expansions[stage.name])
    for name, stage in state.stages.items():
        found = prepared.expansions.get(name)
        if found is None:
            engine.handle(events.DeferStage(name, choices[name]), now)
            found = _expand_late(engine, stage) if stage.wanted else None
        if found is not None:
            stale = Freshness(folder, state, stage).check(found)
            engine.handle(events.ListStage(name, found, choices[name], stale), now)
    refusals = [f"`run` would refuse this: {each.error.why}" for each in state.stages.values() if each.error]
    tallies = {name: _tally(engine, stage, before) for name, stage in state.stages.items()}
    return Forecast(tallies, state.notes + refusals)


def _expand_late(engine: Engine, stage: StageState) -> Expansion | None:
    """Its files are there to be read if what it needs is done."""
    if not engine.dependencies.may_list(stage):
        return None
    try:
        return Lister.for_late(stage.spec, as_listed(engine.state)).expand(stage.spec)
    except OutlastError:  # which `run` will say, unless they are there by then
        return None


def _tally(engine: Engine, stage: StageState, before: bytes) -> Tally:
    state = engine.state
    tasks = (task for task in stage.members if state.membership[task] == ACTIVE or not stage.listed)
    counts = Counter(
        (state.status[task] == SUCCEEDED, task < len(before) and before[task] == SUCCEEDED) for task in tasks
    )
    return Tally(counts[True, True], counts[False, True], counts[False, False] if stage.listed else None)
