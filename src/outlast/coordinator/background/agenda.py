"""Which stages to look at for file work: a late listing, or a merge."""

from __future__ import annotations

from ...base.clock import Clock
from ...core.engine import Engine
from ...core.state.records import StageState

SWEEP_EVERY = 1.0


class Agenda:
    """Gives the stages that have changed, so that many stages do not slow a step. Once a second, it gives all."""

    def __init__(self, engine: Engine, clock: Clock) -> None:
        self._state, self._dependencies, self._clock = engine.state, engine.dependencies, clock
        self._touched: set[StageState] = set()
        self._next_sweep = 0.0

    def take(self, everything: bool) -> list[StageState]:
        state, now = self._state, self._clock.monotonic()
        touched = self._touched | self._dependencies.take_touched()
        # Listings and merges wait until outputs are published, so until then these stay on the agenda.
        self._touched = touched if state.unpublished else set()
        if everything or now >= self._next_sweep:
            self._next_sweep = now + SWEEP_EVERY
            return list(state.stages.values())
        return sorted(filter(state.is_current, touched), key=lambda stage: stage.place)
