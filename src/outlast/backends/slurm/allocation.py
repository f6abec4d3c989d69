"""The nodes of the `salloc` or `sbatch` job that `run` was typed in. That job is the user's, so we never end it."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import time
from collections.abc import Collection

from ...base.errors import OutlastError
from ...base.records import Json
from ...base.text import plural
from ...core.state import Agent
from ...protocol.plan import Site, Stage
from ...protocol.programs import python_command
from ...protocol.resources import Capacity, Resources
from ..base import FixedHosts, RunEnded, Say, too_big
from . import client, commands, replies
from .backend import SlurmBackend, memory_key

_INHERITED = ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU")


class AllocationBackend(FixedHosts):
    remedy = "Check that `srun hostname` works in this allocation."

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.node_names = self._cpus = dict[str, int](site.survey.get("cpus", {}))
        self.memory_key = memory_key(site)
        self._steps: dict[Agent, subprocess.Popen[bytes]] = {}
        self._capacities: dict[str, Capacity] = {}
        self._winding_ends: float | None = None

    def survey(self, say: Say) -> Json:
        reply = client.call_patiently(
            ["squeue", "--noheader", f"--jobs={self.site.allocation}", "--format=%T|%N|%L"], say
        )
        found = re.search(r"(?m)^RUNNING\|(\S+)\|(\S+)", reply.out)
        if not found:
            raise OutlastError(f"SLURM_JOB_ID names job {self.site.allocation}, which is not running. Unset it.")
        counts = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
        cpus = [int(count) for count, times in counts for _ in range(int(times or 1))]
        as_started = dict(zip(replies.nodes_in(os.environ.get("SLURM_JOB_NODELIST", "")), cpus, strict=False))
        left = replies.parse_time(found[2])
        return {
            "cpus": {node: as_started.get(node, min(cpus, default=1)) for node in replies.nodes_in(found[1])},
            "ends": left and time.time() + left,
            "cluster": SlurmBackend(self.site).survey(say)["cluster"],
        }

    def eligible(self, stage: Stage, size: Resources) -> Collection[str]:
        return {node for node in super().eligible(stage, size) if self._capacity(node).holds(size)}

    def objection(self, stage: Stage, size: Resources) -> str | None:
        if len(self.eligible(stage, size)) >= size.nodes:
            return None
        known = max(self._capacities.values(), default=None)
        each = known.describe() if known else plural(max(self._cpus.values()), "CPU")
        where = f"job {self.site.allocation}, which this runs in, has {plural(len(self._cpus), 'node')} of {each}"
        return too_big(stage, size, where, "Ask salloc or sbatch for more, or use a site with `mode: pool`")

    def _capacity(self, node: str) -> Capacity:
        return self._capacities.get(node) or Capacity(
            min(self._cpus[node], self.site.cpus or 1 << 30), 1 << 40, 1 << 20
        )

    def setup_for(self, agent: Agent) -> Json:
        ends = self.site.survey["ends"]
        return super().setup_for(agent) | {"in_slurm": True, "in_allocation": True, "life": ends and ends - time.time()}

    def supply(self, now: float) -> None:
        if (ends := self.site.survey["ends"]) and now > ends - 15 and not self.ledger.assigned:
            raise RunEnded("stopped", f"Job {self.site.allocation} is out of time. Run again to resume.")
        self._capacities.update((agent.node, agent.capacity) for agent in self.ledger.agents.values() if agent.up_at)
        for lane in self.engine.placement.lanes():
            if why := self.objection(lane.stage.spec, lane.size):
                raise RunEnded("refused", why)
        super().supply(now)

    def act(self) -> None:
        env = commands.clean_environment(os.environ) | {
            name: os.environ[name] for name in _INHERITED if name in os.environ
        }
        while self.to_start:
            folder = self.folder_of(agent := self.to_start.pop())
            argv = ["srun", f"--jobid={self.site.allocation}", "--overlap", "--no-kill", "--export=ALL", "--nodes=1"]
            argv += ["--ntasks=1", f"--nodelist={agent.node}", f"--cpus-per-task={self._cpus[agent.node]}"]
            argv += [*python_command(sys.executable, "outlast.agent.guardian"), folder.path]
            with open(folder.console, "ab") as console:
                self._steps[agent] = subprocess.Popen(
                    argv, stdin=subprocess.DEVNULL, stdout=console, stderr=console, env=env, start_new_session=True
                )

    def watch(self, now: float) -> None:
        for agent in [agent for agent, step in self._steps.items() if step.poll() is not None]:
            del self._steps[agent]
            self.vanished(agent, now)

    def agent_left(self, agent: Agent) -> None:
        super().agent_left(agent)
        if agent in self._steps and agent.gone and not agent.gone["dead"]:
            self._steps[agent].terminate()

    def wind_down(self, now: float) -> bool:
        self._winding_ends = self._winding_ends or time.monotonic() + 8
        if time.monotonic() < self._winding_ends:
            return not self._steps
        for step in self._steps.values():
            step.kill()
        return True
