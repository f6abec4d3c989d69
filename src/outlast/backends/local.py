"""This machine, and starting an agent's process on it."""

from __future__ import annotations

import contextlib
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from ..agent.launch import containers
from ..agent.node import share
from ..base.io import records
from ..base.io.records import Json
from ..base.process import ownership, procs
from ..base.process.procs import Identity
from ..protocol import backend
from ..protocol.backend import BackendCommand, Observation
from ..protocol.inventory import ThisMachine
from ..protocol.programs import MARK, agent_command
from ..rundir.folder import RunFolder
from ..rundir.paths import AgentFolder, scratch_folder
from .gateway import Backend, Context, Gateway, Remains, Say

EXIT_SECONDS = 8.0  # for a dismissed agent to end by itself
POLL_EVERY = 0.1


class LocalGateway(Gateway):
    """The machine that `run` was typed on."""

    cache_seconds = 0.0

    def survey(self, say: Say) -> Json:
        return {"capacity": [self.site.cpus or share.cpus_here(), share.mem_here()]}

    def inventory(self) -> ThisMachine:
        cpus, mem = self.site.survey["capacity"]
        return ThisMachine(procs.host_name(), cpus, mem, lambda: len(share.gpus_here()))

    def connect(self, context: Context) -> Backend:
        return LocalBackend(context)

    def has_successors(self, folder: RunFolder, remains: Remains) -> bool:
        agents = [*remains.agents, *remains.departed]
        return any(procs.is_alive(who) for agent in agents for who in _guardians(folder, agent))


@dataclass
class _LocalAgent:
    """What is known of an agent's processes."""

    guardian: subprocess.Popen[bytes] | None = None  # if this coordinator started it
    process: Identity | None = None
    must_end_by: float | None = None


class LocalBackend(Backend):
    """Starts agents as detached processes, and reports one as ended only after sweeping up its tasks."""

    def __init__(self, context: Context) -> None:
        self._folder, self._clock = context.folder, context.clock
        self._agents: dict[str, _LocalAgent] = {}
        self._next_poll = 0.0
        self._is_shutting_down = False

    def observe(self) -> list[Observation]:
        now, observations = self._clock.monotonic(), list[Observation]()
        is_due = now >= self._next_poll
        if is_due:
            self._next_poll = now + POLL_EVERY
        for name, agent in list(self._agents.items()):
            if (is_due or agent.must_end_by is not None) and self._has_ended(name, agent, now):
                self._sweep(name)
                del self._agents[name]
                observations.append(backend.AgentEnded(name))
        if self._is_shutting_down and not self._agents:
            observations.append(backend.ShutDownDone())
        return observations

    def execute(self, commands: list[BackendCommand]) -> None:
        for command in commands:
            match command:
                case backend.StartAgent(name):
                    self._agents[name] = _LocalAgent(self._start(name))
                case backend.WatchAgent(name):
                    self._agents.setdefault(name, _LocalAgent()).process = command.process
                case backend.EndAgent(name) if name in self._agents:
                    self._end(name, command.by_force)
                case backend.ShutDown():
                    self._is_shutting_down = True

    def _start(self, name: str) -> subprocess.Popen[bytes] | None:
        folder = self._folder.agent(name)
        return start_agent([*agent_command(sys.executable), folder.path], folder)

    def _end(self, name: str, by_force: bool) -> None:
        self._agents[name].must_end_by = self._clock.monotonic() + (0 if by_force else EXIT_SECONDS)
        if by_force:
            self._kill(name)
            self._sweep(name)

    def _has_ended(self, name: str, agent: _LocalAgent, now: float) -> bool:
        if agent.must_end_by is None:
            return self._is_alive(name, agent) is False
        if now >= agent.must_end_by:
            self._kill(name)
            return True
        return not self._is_alive(name, agent)

    def _is_alive(self, name: str, agent: _LocalAgent) -> bool | None:
        """Whether the agent or its guardian is. None if it is on another machine, where the run was started before."""
        if agent.guardian and agent.guardian.poll() is None:
            return True
        known = [*_guardians(self._folder, name), *filter(None, [agent.process])]
        if any(who["host"] != procs.host_name() for who in known):
            return None
        return any(map(procs.is_alive, known))

    def _kill(self, name: str) -> None:
        for who in _guardians(self._folder, name):
            ownership.end_agent_of(who)

    def _sweep(self, name: str) -> None:
        """For when the agent and its guardian were both killed."""
        run = self._folder.id
        ownership.kill_until_gone(lambda: procs.marked(MARK, f"{run}/{name}/"))
        containers.remove_all(scratch_folder(run, name))
        shutil.rmtree(scratch_folder(run, name), ignore_errors=True)


def _guardians(folder: RunFolder, agent: str) -> list[Identity]:
    """The one that has claimed the agent's folder, if one has."""
    return records.Tail(folder.agent(agent).claim).read()


def start_agent(
    argv: list[str], folder: AgentFolder, env: Mapping[str, str] | None = None
) -> subprocess.Popen[bytes] | None:
    """None if it cannot be started. Its console then says why, as it would of an agent that ended at once."""
    try:
        with open(folder.console, "ab") as console:
            return subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=console, stderr=console, env=env, start_new_session=True
            )
    except OSError as error:
        with contextlib.suppress(OSError):
            records.append_to(folder.console, f"outlast: {error}\n".encode(errors="replace"))
        return None
