"""What an agent has been asked to run, before it has any process."""

from __future__ import annotations

import json
from typing import NamedTuple

from ...base.taskid import params_of
from ...protocol.messages import StageSpec, TaskExtras
from ...protocol.plan import with_setup
from ...protocol.resources import Resources
from ...rundir.paths import attempt_name

NO_EXTRAS = TaskExtras()  # shared by most tasks, so that one `is` rules out every extra


class Patterns:
    """The regular expressions that a stage looks for in its output. The agent itself never runs them."""

    def __init__(self, stage: StageSpec | None) -> None:
        self.progress = stage.stall.get("progress") if stage and stage.stall else None
        self.done = stage.checkpoint.get("done") if stage and stage.checkpoint else None
        rules = [rule for rule in stage.rules if rule.get("match")] if stage else []
        self.all = list(dict.fromkeys(filter(None, [*(rule["match"] for rule in rules), self.progress, self.done])))
        self.can_stop = any(rule.get("stop") for rule in rules)


class StageSetup:
    """One revision of a stage, made ready to be used many times."""

    def __init__(self, spec: StageSpec) -> None:
        self.spec = spec
        self.patterns = Patterns(spec)
        self.script = with_setup(spec.setup, spec.run)
        self.has_workers = spec.body.uses_worker
        self.has_warm_slots = self.has_workers or spec.service is not None
        self.key = json.dumps(spec.to_json()) if self.has_warm_slots else ""  # the same under a new coordinator


class Work(NamedTuple):
    """An attempt that has been handed to this agent."""

    task: int
    number: int  # of the attempt
    id: str
    extras: TaskExtras
    stage: StageSetup
    size: Resources
    call: str = ""  # for a Python call, what its worker is to run

    @property
    def script(self) -> str:
        return self.stage.script if self.extras.run is None else self.extras.run

    @property
    def name(self) -> str:
        return attempt_name(self.task, self.number)

    @property
    def params(self) -> dict[str, str]:
        return params_of(self.id) | self.extras.params
