"""What a run already holds that a stage's shards go by."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field
from typing import TYPE_CHECKING

from ..base.structs import struct
from ..protocol.plan import Expansion, TaskDetails

if TYPE_CHECKING:
    from ..core.state.run import RunState


@struct
class Surroundings:
    """What a stage's shards depend on, beyond its keys and its input."""

    earlier: Mapping[str, TaskDetails] = field(default_factory=dict)  # its tasks as they were last listed
    upstream: Expansion | None = None  # the stage that they are `from`


def as_listed(state: RunState) -> dict[str, Expansion]:
    """The tasks of each sharded stage, as the run has them. It is a copy, which another thread may read."""
    listed = {}
    for stage in state.stages.values():
        if stage.shard_sets:
            details = {state.ids[task]: state.details[task] for task in stage.members}
            listed[stage.spec.name] = Expansion(list(details), details, stage.shard_sets)
    return listed
