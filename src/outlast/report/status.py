"""A run's summary as the JSON that `status` prints."""

from __future__ import annotations

from dataclasses import asdict

from ..base.io.records import Json
from ..protocol.summary import Summary
from ..rundir.folder import RunFolder
from .plain import seconds_left


def status_json(summary: Summary, folder: RunFolder) -> Json:
    return {
        "name": summary.name,
        "state": summary.state,
        "counts": summary.counts.public(),
        "held": summary.held,
        "quarantined": summary.quarantined,
        "quarantined_gpus": summary.quarantined_gpus,
        "waiting_for": summary.waiting_for,
        "gpus": [asdict(each) for each in summary.gpus] if summary.is_live else [],
        "seconds_left": seconds_left(summary),
        "best": [
            {"id": task.id, "values": task.values, "metrics": task.metrics}
            for each in summary.best
            for task in each.tasks
        ],
        "problems": summary.problems,
        "dir": folder.path,
        "stages": [
            {"name": stage.name, "counts": stage.counts.public(), "rows": stage.rows and asdict(stage.rows)}
            | ({"rejects": {"rows": stage.rejects, "file": folder.rejects(stage.name)}} if stage.rejects else {})
            for stage in summary.stages
        ],
    }
