"""Turns the core's commands into messages for agents, and publishes accepted outputs."""

from __future__ import annotations

import base64
import hashlib
import json
import os
import shutil
from typing import Any

from ..base import records
from ..base.records import Json
from ..core.engine import Engine, Start, Stop
from ..core.ledger import Ledger
from ..core.state import Agent
from ..protocol.paths import AgentFolder, attempt_name
from ..store.folder import RunFolder
from .post import Post

_STAGE_KEYS = ("name", "run", "setup", "env", "workdir", "wrap", "launch", "rules", "stall", "checkpoint", "outputs")
_TASK_KEYS = (
    *("params", "literal", "run", "wrap", "wrap_values", "keep", "module"),
    *("shard", "piece", "input", "output", "output_required"),
)


class Dispatch:
    def __init__(self, folder: RunFolder, engine: Engine, post: Post) -> None:
        self._folder = folder
        self._engine = engine
        self._ledger = engine.ledger
        self._post = post
        self._needs: dict[tuple[str, tuple[int, ...]], tuple[str, str]] = {}

    def forget_needs(self) -> None:
        self._needs.clear()

    def stop(self, command: Stop) -> None:
        self._post.send(command.agent, {"t": "stop", "task": command.task, "how": command.how})

    def start(self, command: Start) -> None:
        ledger = self._ledger
        tasks = [task for task in command.tasks if task in command.agents[0].tasks]
        if not tasks:
            return
        spec, assignment = ledger.stage_of[tasks[0]].spec, ledger.assigned[tasks[0]]
        for rank, agent in enumerate(command.agents):
            if self._is_new_to(agent, f"stage {spec.name}"):
                described = {key: getattr(spec, key) for key in (*_STAGE_KEYS, "folder")}
                self._post.send(agent, {"t": "stage", "spec": described})
            rows: list[list[Any]] = [[task, ledger.attempts[task], ledger.ids[task]] for task in tasks]
            for row in rows if ledger.details or spec.needs or spec.task_dir or assignment.port else ():
                row.append(self._extra(row[0], agent))
                if assignment.port:
                    nodes = [member.node for member in command.agents]
                    master = command.agents[0].hello["address"]
                    row[-1]["gang"] = {"rank": rank, "nodes": nodes, "master": master, "port": assignment.port}
            self._post.send(agent, {"t": "start", "stage": spec.name, "size": assignment.size.to_json(), "tasks": rows})

    def publish(self) -> None:
        """Only after the success is in the journal, and harmless to do twice."""
        ledger = self._ledger
        for task, accepted in ledger.unpublished.items():
            source = AgentFolder(self._folder.agent(accepted["agent"])).output(attempt_name(task, accepted["attempt"]))
            target = self._folder.output(accepted["output"])
            if os.path.lexists(source):
                records.make_folders(os.path.dirname(target))
                if os.path.isdir(target) and not os.path.islink(target):
                    shutil.rmtree(target)
                elif os.path.isdir(source) and os.path.lexists(target):
                    os.unlink(target)
                if not os.path.islink(source):
                    os.chmod(source, os.stat(source).st_mode & 0o755)
                os.replace(source, target)
        if ledger.unpublished:
            self._engine.record({"t": "published", "tasks": list(ledger.unpublished)})

    def _is_new_to(self, agent: Agent, thing: str) -> bool:
        has = self._post.open(agent).has
        is_new = thing not in has
        has.add(thing)
        return is_new

    def _extra(self, task: int, agent: Agent) -> Json:
        details: Any = self._ledger.details.get(task, {})
        extra = {key: details[key] for key in _TASK_KEYS if key in details}
        if folder := task_dir(self._folder, self._ledger, task):
            extra["dir"] = folder
        if "input" in extra:
            extra["input"] = self._folder.input(extra["input"])
            if self._ledger.plan.site.backend == "ssh":
                with open(extra.pop("input"), "rb") as file:
                    extra["payload"] = base64.b64encode(file.read()).decode()
        if self._ledger.stage_of[task].spec.needs or "after" in details:
            extra["needs"], content = self._needs_file(task)
            if self._is_new_to(agent, extra["needs"]):
                self._post.send(agent, {"t": "file", "name": extra["needs"], "content": content})
        return extra

    def _needs_file(self, task: int) -> tuple[str, str]:
        ledger, spec = self._ledger, self._ledger.stage_of[task].spec
        key = (spec.name, tuple(self._engine.gates.sources(task)))
        if key not in self._needs:
            whole = [member for need in spec.needs if not need.same for member in ledger.stages[need.stage].members]
            content = "".join(json.dumps(self._describe(source)) + "\n" for source in dict.fromkeys([*whole, *key[1]]))
            if len(self._needs) > 1000:
                self._needs.clear()
            self._needs[key] = f"needs-{hashlib.sha256(content.encode()).hexdigest()[:16]}.jsonl", content
        return self._needs[key]

    def _describe(self, task: int) -> Json:
        ledger = self._ledger
        described: Json = {"id": ledger.ids[task], "params": ledger.params(task)}
        described |= {"dir": task_dir(self._folder, ledger, task), "metrics": ledger.metrics.get(task, {})}
        if output := ledger.details.get(task, {}).get("output"):
            described["output"] = self._folder.output(output)
        return described


def task_dir(folder: RunFolder, ledger: Ledger, task: int) -> str | None:
    if not ledger.setting(task, "task_dir"):
        return None
    return folder.task_dir(ledger.ids[task], ledger.generation.get(task, 0))
