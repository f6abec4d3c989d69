"""The nodes that a run has seen, with those that its site remembers."""

from __future__ import annotations

from collections import defaultdict

from ..base.records import Json
from ..core.state import HEALTHY, SET_ASIDE
from ..store.history import History


def node_rows(history: History | None, remembered: dict[str, Json]) -> list[Json]:
    rows = defaultdict[str, Json](lambda: {"state": HEALTHY, "succeeded": 0, "failed": 0, "why": None, "until": None})
    if history:
        for attempt in (attempt for task in range(len(history.ledger.ids)) for attempt in history.attempts(task)):
            if attempt.wall is not None and attempt.cause not in ("cancelled", "preempted"):
                rows[attempt.node]["failed" if attempt.cause else "succeeded"] += 1
        for node in history.ledger.tally.nodes.values():
            rows[node.name] |= {"state": node.state, "why": None if node.state == HEALTHY else node.why}
    for name, entry in remembered.items():
        rows[name] |= {"state": SET_ASIDE, "why": entry["why"], "until": entry["until"]}
    return [{"node": name, **rows[name]} for name in sorted(rows)]
