"""The nodes that a run has seen, with those that its site remembers."""

from __future__ import annotations

from collections import defaultdict

from ..base.io.records import Json
from ..protocol.causes import Cause, NodeState
from ..store.history import History
from ..store.node_memory import RememberedNode


def node_rows(history: History | None, remembered: dict[str, RememberedNode]) -> list[Json]:
    rows = defaultdict[str, Json](
        lambda: {"state": NodeState.HEALTHY, "succeeded": 0, "failed": 0, "why": None, "until": None, "sick_gpus": {}}
    )
    if history:
        for attempt in (attempt for task in range(len(history.state.ids)) for attempt in history.attempts(task)):
            if attempt.wall is not None and attempt.cause not in (Cause.CANCELLED, Cause.PRUNED, Cause.PREEMPTED):
                rows[attempt.node]["failed" if attempt.cause else "succeeded"] += 1
        for node in history.state.node_history.nodes.values():
            if not node.state.takes_work:  # users see two such states: paused for either reason, and quarantined
                rows[node.name] |= {"state": NodeState.SUSPECT if node.state.is_paused else node.state}
            rows[node.name]["why"] = None if node.state.takes_work else node.why
        for name, gpus in history.state.node_history.sick_gpus.items():
            rows[name]["sick_gpus"] = dict(gpus)
    for name, entry in remembered.items():
        rows[name] |= {"state": NodeState.QUARANTINED, "why": entry.why, "until": entry.until}
    return [{"node": name, **rows[name]} for name in sorted(rows)]
