"""Expanding the stages of one plan, some of which go by others, or by what the run already holds."""

from __future__ import annotations

from ..protocol.plan import Expansion, Stage
from ..shards.surroundings import Surroundings
from .expand import expand


class Lister:
    """Expands each stage once. `earlier` has the sharded stages as the run last listed them."""

    def __init__(self, stages: list[Stage], earlier: dict[str, Expansion], split_inputs: bool = True) -> None:
        self._stages = {stage.name: stage for stage in stages}
        self._earlier, self._split_inputs = earlier, split_inputs
        self.found: dict[str, Expansion] = {}
        self.total = 0  # of the tasks that it has expanded

    @classmethod
    def for_late(cls, stage: Stage, listed: dict[str, Expansion]) -> Lister:
        """For one stage, once those above it have been listed."""
        lister = cls([stage], listed)
        lister.found = {name: found for name, found in listed.items() if name == stage.shards_from}
        return lister

    def expand(self, stage: Stage) -> Expansion:
        if stage.name not in self.found:
            upstream = None
            if above := stage.shards_from:
                upstream = self.found.get(above) or self.expand(self._stages[above])
            earlier = self._earlier[stage.name].details if stage.name in self._earlier else {}
            self.found[stage.name] = expand(stage, Surroundings(earlier, upstream), self._split_inputs)
            self.total += len(self.found[stage.name].ids)
        return self.found[stage.name]
