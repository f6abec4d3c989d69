"""This machine."""

from __future__ import annotations

import shutil
import subprocess
import sys
import time

from ..agent import node
from ..base import ownership, procs, records
from ..base.records import Json
from ..core.state import Agent
from ..protocol.paths import scratch_folder
from ..protocol.plan import Site, Stage
from ..protocol.programs import MARK, python_command
from ..protocol.resources import Capacity, Resources
from .base import Context, FixedHosts, Say, too_big

EXIT_SECONDS = 8.0


class LocalBackend(FixedHosts):
    cache_seconds = 0.0

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.node_names = [procs.host_name()]
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self._exiting: dict[Agent, float] = {}
        self._next_look = 0.0

    def survey(self, say: Say) -> Json:
        return {"capacity": [self.site.cpus or node.cpus_here(), node.mem_here()]}

    def objection(self, stage: Stage, size: Resources) -> str | None:
        if size.nodes > 1 or size.host not in (None, *self.node_names):
            return too_big(stage, size, f"this runs only on {procs.host_name()}", "Choose a site with --on")
        cpus, mem = self.site.survey["capacity"]
        here = Capacity(cpus, mem, len(node.gpus_here()) if size.gpus else 0)
        if here.holds(size):
            return None
        remedy = f"Ask for less, or allow more with -j {size.cpus}" if size.cpus > here.cpus else "Ask for less"
        return too_big(stage, size, f"this machine has {here.describe()}", remedy + ", or choose a site with --on")

    def ceiling(self, stage: Stage, size: Resources) -> tuple[int | None, float | None]:
        return self.site.survey["capacity"][1], None

    def attach(self, context: Context) -> None:
        super().attach(context)
        self._exiting = {agent: 0.0 for agent in self.ledger.departed.values() if agent.gone and not agent.gone["dead"]}

    def act(self) -> None:
        while self.to_start:
            folder = self.folder_of(agent := self.to_start.pop())
            argv = [*python_command(sys.executable, "outlast.agent.guardian"), folder.path]
            with open(folder.console, "ab") as console:
                self._children[agent.id] = subprocess.Popen(
                    argv, stdin=subprocess.DEVNULL, stdout=console, stderr=console, start_new_session=True
                )

    def watch(self, now: float) -> None:
        if time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + (0.004 if self.ledger.ending else 0.1)
        for agent in list(self.ledger.agents.values()):
            if agent not in self.to_start and self._is_alive(agent) is False:
                self._sweep(agent)
                self.vanished(agent, now)
        for agent, deadline in list(self._exiting.items()):
            if time.monotonic() >= deadline:
                self._kill(agent)
            elif self._is_alive(agent):
                continue
            self._sweep(agent)
            del self._exiting[agent]
            self.engine.agent_dead(agent)

    def agent_left(self, agent: Agent) -> None:
        super().agent_left(agent)
        assert agent.gone is not None
        self._exiting[agent] = time.monotonic() + EXIT_SECONDS * agent.gone["dead"]
        if not agent.gone["dead"]:
            self._kill(agent)
            self._sweep(agent)

    def wind_down(self, now: float) -> bool:
        return not self._exiting

    def _is_alive(self, agent: Agent) -> bool | None:
        """Its guardian or itself. None if it is on another machine, where the run was started before."""
        child = self._children.get(agent.id)
        if child and child.poll() is None:
            return True
        claim = records.Tail(self.folder_of(agent).claim).read()
        states = [procs.is_alive(who) for who in [*claim, *filter(None, [agent.hello.get("process")])]]
        if None in states and claim[0]["host"] != procs.host_name():
            return None
        return any(states)

    def _kill(self, agent: Agent) -> None:
        for who in records.Tail(self.folder_of(agent).claim).read():
            ownership.end_agent_of(who)

    def _sweep(self, agent: Agent) -> None:
        """For when the agent and its guardian were both killed."""
        run = self.context.folder.id
        ownership.kill_until_gone(lambda: procs.marked(MARK, f"{run}/{agent.id}/"))
        shutil.rmtree(scratch_folder(run, agent.id), ignore_errors=True)
