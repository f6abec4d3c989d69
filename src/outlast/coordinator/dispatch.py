"""Turns the core's commands into messages for agents."""

from __future__ import annotations

import base64
import hashlib
import itertools
import json
import os
import sys
from pathlib import Path

from ..base.errors import assert_never
from ..base.records import Json, changed_at, make_folders, replace_file
from ..core import decisions
from ..core.decisions import ChannelCommand
from ..core.engine import Engine
from ..core.entities import SUCCEEDED, AgentState
from ..protocol import messages
from ..protocol.folder import RunFolder
from ..protocol.gateway import Gateway
from ..protocol.messages import Gang, TaskExtras, TaskOrder
from ..protocol.plan import WHOLE, Piece
from ..store.history import task_dir
from .channels import AgentChannels, Channel
from .storage import Storage

MOST_NEEDS_FILES = 1000  # that are kept ready


class Dispatch:
    """Tells an agent all that an attempt needs, each stage and file only once. It reads the state, and changes none."""

    def __init__(
        self, folder: RunFolder, engine: Engine, gateway: Gateway, channels: AgentChannels, storage: Storage
    ) -> None:
        self._folder, self._engine, self._state = folder, engine, engine.state
        self._gateway, self._channels, self._storage = gateway, channels, storage
        self._needs: dict[tuple[str, int, tuple[int, ...]], messages.StoreFile] = {}

    def forget_needs(self) -> None:
        """For when a task that others need is to run again."""
        self._needs.clear()

    def carry_out(self, command: ChannelCommand, now: float) -> None:
        match command:
            case decisions.SendTasks(agents, tasks):
                for batch in self._by_spec([task for task in tasks if task in agents[0].tasks]):
                    self._send_tasks(agents, batch)
            case decisions.SendStop(agent, task, how):
                self._channels.send(agent, messages.StopTask(task, how))
            case decisions.SendTimeLeft(agent, ends_at):
                self._channels.send(agent, messages.TimeLeft(ends_at - now))
            case decisions.SendMessage(agent, message):
                self._channels.send(agent, message)
            case decisions.Dismiss(agent):
                self._channels.send(agent, messages.Quit())
            case decisions.OpenChannel(agent):
                self._channels.open(agent)
                self._channels.send(agent, self._setup_for(agent, now))
            case decisions.DiscardChannel(agent):
                self._channels.discard(agent)
            case _:
                assert_never(command)

    def _setup_for(self, agent: AgentState, now: float) -> messages.Setup:
        plan, site, gateway = self._state.plan, self._state.plan.site, self._gateway
        order, ends_at = self._state.jobs[agent.job].order, self._engine.topology.ends_at
        return messages.Setup(
            protocol=messages.VERSION,
            lease=self._state.lease,
            run_folder=self._folder.path,
            run_id=self._folder.id,
            python=None if gateway.is_remote else sys.executable,
            node=order.node,
            rank=order.agents.index(agent.id),
            cpus=site.cpus,
            wants_gpus=any(stage.resources.gpus or stage.sizing or stage.tasks is not None for stage in plan.stages),
            in_job=gateway.in_job,
            idle=site.idle,
            beat=site.beat,
            health=site.health,
            health_folder=site.folder,
            health_deadline=site.health_timeout,
            drill=plan.drill,
            remote=gateway.is_remote,
            in_allocation=gateway.in_allocation,
            life=ends_at - now if ends_at else order.least_life or order.life,  # until `TimeLeft` says more
            preemptible=order.preemptible,
            mem=order.capacity.mem,
            signals_all=gateway.signals_all,
            binds_cpus=gateway.binds_cpus,
            script_setup=site.setup,
            outage=site.outage,
            gpu_checks=site.gpu_checks,
            edition=messages.EDITION,
        )

    def _by_spec(self, tasks: list[int]) -> list[list[int]]:
        state = self._state
        if not state.edits:
            return [tasks] if tasks else []
        return [
            list(batch) for _, batch in itertools.groupby(tasks, lambda task: state.details_of(task).get("revision"))
        ]

    def _send_tasks(self, agents: list[AgentState], tasks: list[int]) -> None:
        state = self._state
        spec, assignment = state.spec(tasks[0]), state.assigned[tasks[0]]
        revision = state.details_of(tasks[0]).get("revision", state.stage_of[tasks[0]].revision)
        for rank, agent in enumerate(agents):
            channel = self._channels.get(agent)
            if channel is None:
                continue
            if channel.revisions.get(spec.name) != revision:
                channel.revisions[spec.name] = revision
                self._channels.send(agent, messages.DefineStage(messages.StageSpec.of(spec)))
            gang = _gang(agents, rank, assignment.port) if assignment.port else None
            all_have_extras = bool(spec.needs or spec.task_dir or gang)
            orders = []
            for task in tasks:
                extras = self._extras(task, channel, gang) if all_have_extras or task in state.details else None
                orders.append(TaskOrder(task, state.attempts[task], state.ids[task], extras))
            self._channels.send(agent, messages.StartTasks(spec.name, assignment.size, orders))

    def _extras(self, task: int, channel: Channel, gang: Gang | None) -> TaskExtras:
        details = self._state.details_of(task)
        extras = TaskExtras(
            params=details.get("params", {}),
            literal=details.get("literal", False),
            run=details.get("run"),
            wrap=details.get("wrap", []),
            wrap_values=details.get("wrap_values", {}),
            keep=details.get("keep", {}),
            module=details.get("module"),
            shard=details.get("shard"),
            piece=self._piece(task),
            keeps_rows=bool((self._state.stage_of[task].spec.shards or {}).get("keeps_rows")),
            output=details.get("output"),
            output_required=details.get("output_required", False),
            task_dir=task_dir(self._folder, self._state, task),
            gang=gang,
        )
        if "input" in details and self._gateway.is_remote:
            payload = self._storage.insist(Path(self._folder.input(details["input"])).read_bytes)
            extras.payload = base64.b64encode(payload).decode()
        elif "input" in details:
            extras.input = self._folder.input(details["input"])
        if self._state.stage_of[task].spec.needs or "after" in details:
            needs = self._needs_file(task)
            extras.needs = needs.name
            if needs.name not in channel.files:
                channel.files.add(needs.name)
                self._channels.send(channel.agent, needs)
        return extras

    def _piece(self, task: int) -> Piece | None:
        piece = self._state.details_of(task).get("piece")
        if self._state.stage_of[task].spec.shards_from:
            piece = self._storage.insist(lambda: self._output_above(task))
        if piece and self._gateway.is_remote:
            self._storage.insist(lambda: make_folders(self._folder.cache))
            self._storage.insist(lambda: replace_file(self._folder.parcel_order(task), json.dumps(piece).encode()))
        return piece

    def _output_above(self, task: int) -> Piece:
        state, name = self._state, self._state.stage_of[task].spec.shards_from
        above = next(each for each in self._engine.dependencies.sources(task) if state.stage_of[each].spec.name == name)
        path = self._folder.output(state.details[above]["output"])
        written_at = state.outputs_seen[above] if above in state.outputs_seen else changed_at(path)
        part = [path, written_at, state.output_bytes.get(above, 0), False]
        return Piece(format=WHOLE, suffix=os.path.splitext(path)[1], delimiter="", parts=[part])

    def _needs_file(self, task: int) -> messages.StoreFile:
        state, spec = self._state, self._state.stage_of[task].spec
        sources = tuple(each for each in self._engine.dependencies.sources(task) if state.status[each] == SUCCEEDED)
        stages = [state.stages[need.stage] for need in spec.needs if not need.same]
        key = spec.name, sum(stage.counts[SUCCEEDED] for stage in stages), sources
        if key not in self._needs:
            whole = [member for stage in stages for member in stage.members if state.status[member] == SUCCEEDED]
            content = "".join(json.dumps(self._describe(each)) + "\n" for each in dict.fromkeys([*whole, *sources]))
            if len(self._needs) > MOST_NEEDS_FILES:
                self._needs.clear()
            name = f"needs-{hashlib.sha256(content.encode()).hexdigest()[:16]}.jsonl"
            self._needs[key] = messages.StoreFile(name, content)
        return self._needs[key]

    def _describe(self, task: int) -> Json:
        """A line of $OUTLAST_NEEDS."""
        state = self._state
        described: Json = {"id": state.ids[task], "params": state.params(task), "node": state.finisher(task).node}
        described |= {"dir": task_dir(self._folder, state, task), "metrics": state.metrics.get(task, {})}
        if output := state.details_of(task).get("output"):
            described["output"] = self._folder.output(output)
        return described


def _gang(agents: list[AgentState], rank: int, port: int) -> Gang:
    first = agents[0]
    return Gang(rank, [agent.node for agent in agents], first.hello.address if first.hello else first.node, port)
