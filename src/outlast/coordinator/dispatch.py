"""Turns the core's commands into messages for agents."""

from __future__ import annotations

import base64
import dataclasses
import itertools
import json
from pathlib import Path

from ..backends.gateway import Gateway
from ..base.errors import assert_never
from ..base.io.records import make_folders, replace_file
from ..core import decisions
from ..core.decisions import ChannelCommand
from ..core.engine import Engine
from ..core.state.records import AgentState
from ..protocol import messages
from ..protocol.body import Calls
from ..protocol.messages import Gang, TaskExtras, TaskOrder
from ..protocol.plan import InputSplit
from ..rundir.folder import RunFolder
from ..store.orders import TaskOrders, setup_for
from .channels import AgentChannels, Channel
from .storage import Storage


class Dispatch:
    """Tells an agent all that an attempt needs, each stage and file only once. It reads the state, and changes none."""

    def __init__(
        self, folder: RunFolder, engine: Engine, gateway: Gateway, channels: AgentChannels, storage: Storage
    ) -> None:
        self._folder, self._engine, self._state = folder, engine, engine.state
        self._gateway, self._channels, self._storage = gateway, channels, storage
        self._orders = TaskOrders(folder, engine.state, engine.dependencies)

    def forget_needs(self) -> None:
        """For when a task that others need is to run again."""
        self._orders.forget_needs()

    def carry_out(self, command: ChannelCommand, now: float) -> None:
        match command:
            case decisions.SendTasks(agents, tasks):
                for batch in self._by_spec([task for task in tasks if task in agents[0].tasks]):
                    self._send_tasks(agents, batch)
            case decisions.SendMessage(agent, message):
                self._channels.send(agent, message)
            case decisions.OpenChannel(agent):
                self._channels.open(agent)
                self._channels.send(agent, self._setup_for(agent, now))
            case decisions.DiscardChannel(agent):
                self._channels.discard(agent)
            case _:
                assert_never(command)

    def _setup_for(self, agent: AgentState, now: float) -> messages.Setup:
        order, ends_at = self._state.jobs[agent.job].order, self._engine.topology.ends_at
        stage = self._state.stages.get(order.stage)
        return dataclasses.replace(
            setup_for(self._folder, self._state, self._gateway),
            node=order.node,
            rank=order.agents.index(agent.id) if agent.id in order.agents else 0,  # its job has been requeued
            walltime=ends_at - now if ends_at else order.min_walltime or order.walltime,  # until `TimeLeft` says more
            preemptible=order.preemptible,
            mem=order.capacity.mem,
            may_be_requeued=stage is not None and stage.spec.body.may_be_requeued,
        )

    def _by_spec(self, tasks: list[int]) -> list[list[int]]:
        if not self._state.details:
            return [tasks] if tasks else []
        return [list(batch) for _, batch in itertools.groupby(tasks, self._revision_of)]

    def _revision_of(self, task: int) -> tuple[int, str]:
        details = self._state.details_of(task)
        return details.get("revision", self._state.stage_of[task].revision), details.get("spec", "")

    def _send_tasks(self, agents: list[AgentState], tasks: list[int]) -> None:
        state = self._state
        spec, assignment = state.spec(tasks[0]), state.assigned[tasks[0]]
        revision = self._revision_of(tasks[0])
        calls = self._storage.retry(lambda: self._read_calls(tasks)) if isinstance(spec.body, Calls) else {}
        for rank, agent in enumerate(agents):
            channel = self._channels.get(agent)
            if channel is None:
                continue
            if channel.revisions.get(spec.name) != revision:
                channel.revisions[spec.name] = revision
                self._channels.send(agent, messages.DefineStage(messages.StageSpec.of(spec)))
            gang = _gang(agents, rank, assignment.port) if assignment.port else None
            all_have_extras = bool(spec.needs or spec.task_dir or spec.body.has_own_job or gang)
            orders = []
            for task in tasks:
                details_beside_its_call = len(state.details_of(task)) - (1 if task in calls else 0)
                has_extras = all_have_extras or details_beside_its_call > 0
                extras = self._extras(task, channel, gang) if has_extras else None
                orders.append(TaskOrder(task, state.attempts[task], state.ids[task], extras, calls.get(task, "")))
            self._channels.send(agent, messages.StartTasks(spec.name, assignment.size, orders))

    def _read_calls(self, tasks: list[int]) -> dict[int, str]:
        calls = {}
        with open(self._folder.calls(self._state.plan.session), "rb") as file:
            for task in tasks:
                offset, length = self._state.details[task]["call"]
                file.seek(offset)
                calls[task] = base64.b64encode(file.read(length)).decode()
        return calls

    def _read_input(self, name: str) -> str:
        return base64.b64encode(self._storage.retry(Path(self._folder.input(name)).read_bytes)).decode()

    def _extras(self, task: int, channel: Channel, gang: Gang | None) -> TaskExtras:
        details = self._state.details_of(task)
        extras = self._orders.extras(task, self._split(task))
        extras.gang = gang
        hosts, hello = self._state.folder_hosts.get(task, ()), channel.agent.hello
        if extras.has_progress and not (hello and hello.shared and all(host.is_shared for host in hosts)):
            extras.progress_on = [host.node for host in hosts]
        for name in details.get("shared", ()):
            if name not in channel.files:
                channel.files.add(name)
                self._channels.send(channel.agent, messages.StoreFile(name, self._read_input(name), is_binary=True))
        if needs := self._orders.needs_file(task):
            extras.needs = needs.name
            if needs.name not in channel.files:
                channel.files.add(needs.name)
                self._channels.send(channel.agent, needs)
        return extras

    def _split(self, task: int) -> InputSplit | None:
        split = self._state.details_of(task).get("piece")
        if self._state.stage_of[task].spec.shards_from:
            split = self._storage.retry(lambda: self._orders.output_above(task))
        if split and self._gateway.site.is_remote:
            self._storage.retry(lambda: make_folders(self._folder.cache))
            self._storage.retry(lambda: replace_file(self._folder.upload_order(task), json.dumps(split).encode()))
        return split


def _gang(agents: list[AgentState], rank: int, port: int) -> Gang:
    first = agents[0]
    return Gang(rank, [agent.node for agent in agents], first.hello.address if first.hello else first.node, port)
