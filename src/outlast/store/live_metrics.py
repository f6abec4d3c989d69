"""The metrics of running attempts, as their coordinator last heard them. Entries of ended attempts may linger."""

from __future__ import annotations

from ..base.io import records
from ..protocol.messages import LiveMetrics
from ..protocol.outcomes import Findings
from ..rundir.folder import RunFolder


def save(folder: RunFolder, live: list[LiveMetrics]) -> None:
    records.replace_file(folder.live_metrics, records.encode([each.to_json() for each in live]))


def load(folder: RunFolder) -> dict[tuple[int, int], Findings]:
    """By task and attempt."""
    entries = (LiveMetrics.from_json(data) for saved in records.Tail(folder.live_metrics).read() for data in saved)
    return {(each.task, each.attempt): each.findings for each in entries}
