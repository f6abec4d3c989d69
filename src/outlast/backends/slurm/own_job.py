"""The nodes of the `salloc` or `sbatch` job that `run` was typed in. That job is the user's, so we never end it."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import time
from typing import NamedTuple

from ...base.errors import OutlastError
from ...base.io.call_log import LoggedCall
from ...base.io.records import Json
from ...protocol import backend
from ...protocol.backend import BackendCommand, Observation
from ...protocol.inventory import OwnJob
from ...protocol.programs import agent_command
from ...rundir.folder import RunFolder
from ..gateway import Backend, Context, Gateway, Remains, Say
from ..local import start_agent
from . import client, commands, replies
from .gateway import SlurmGateway, has_written_lately, memory_key

EXIT_SECONDS = 8.0  # for dismissed agents to end their steps
_INHERITED = ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU", "SLURM_MEM_PER_GPU")


class OwnJobGateway(Gateway):
    """For a site whose `allocation` names the job."""

    @property
    def memory_key(self) -> str:
        return memory_key(self.site)

    @property
    def binds_cpus(self) -> bool:
        return bool(self.site.survey.get("binds_cpus"))

    def survey(self, say: Say) -> Json:
        found = self._own_row(client.call_patiently(_squeue(f"--jobs={self.site.allocation}"), say).out)
        if not found:
            raise OutlastError(f"SLURM_JOB_ID names job {self.site.allocation}, which is not running. Unset it.")
        counts = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
        cpus = [int(count) for count, times in counts for _ in range(int(times or 1))]
        as_started = dict(zip(replies.nodes_in(os.environ.get("SLURM_JOB_NODELIST", "")), cpus, strict=False))
        left = replies.parse_time(found[2])
        site = SlurmGateway(self.site).survey(say)
        return {
            "cpus": {node: as_started.get(node, min(cpus, default=1)) for node in replies.nodes_in(found[1])},
            "ends": left and time.time() + left,
            "cluster": site["cluster"],
            "binds_cpus": site["binds_cpus"],
        }

    def inventory(self) -> OwnJob:
        return OwnJob(self.site.allocation or "", self.site.survey["cpus"], self.site.survey["ends"])

    def connect(self, context: Context) -> Backend:
        return OwnJobBackend(self.inventory(), context)

    def has_successors(self, folder: RunFolder, remains: Remains) -> bool:
        reply = client.call(_squeue(f"--user={os.stat(folder.marker).st_uid}"))
        if has_written_lately(folder, remains, self.site):
            return True
        if reply.code == client.NOT_FOUND:
            return remains.awaits_agents
        return bool(remains.agents) and (self._own_row(reply.out) is not None or reply.code != 0)

    def _own_row(self, rows: str) -> re.Match[str] | None:
        """If the job is running: its nodes, and the time that it has left."""
        return re.search(rf"(?m)^{re.escape(self.site.allocation or '')}\|RUNNING\|(\S+)\|(\S+)", rows)


def _squeue(selection: str) -> list[str]:
    """%A is each array element's own id. The last element's is also the array's, which selects them all."""
    return ["squeue", "--noheader", "--all", selection, "--format=%A|%T|%N|%L"]


class _Step(NamedTuple):
    """The `srun` that holds one agent."""

    process: subprocess.Popen[bytes]
    call: LoggedCall


class OwnJobBackend(Backend):
    """Runs each agent as a step. Those of an earlier coordinator are judged by their heartbeats alone."""

    def __init__(self, allocation: OwnJob, context: Context) -> None:
        self._allocation, self._folder, self._clock = allocation, context.folder, context.clock
        self._steps: dict[str, _Step] = {}
        self._unstarted: list[str] = []
        self._shutdown_ends: float | None = None

    def observe(self) -> list[Observation]:
        observations: list[Observation] = [backend.AgentEnded(agent) for agent in self._unstarted]
        self._unstarted = []
        for agent, step in list(self._steps.items()):
            if (code := step.process.poll()) is not None:
                step.call.ended(f"exited {code}")
                del self._steps[agent]
                observations.append(backend.AgentEnded(agent))
        if self._shutdown_ends is not None and (not self._steps or self._clock.monotonic() > self._shutdown_ends):
            for step in self._steps.values():
                step.process.kill()
                step.call.ended("was killed")
            observations.append(backend.ShutDownDone())
        return observations

    def execute(self, commands: list[BackendCommand]) -> None:
        for command in commands:
            match command:
                case backend.StartAgent(agent, node):
                    self._start(agent, node)
                case backend.EndAgent(agent, by_force=True) if agent in self._steps:
                    self._steps[agent].process.terminate()
                case backend.ShutDown():
                    self._shutdown_ends = self._clock.monotonic() + EXIT_SECONDS

    def _start(self, agent: str, node: str) -> None:
        folder = self._folder.agent(agent)
        env = commands.clean_environment(os.environ)
        env |= {name: os.environ[name] for name in _INHERITED if name in os.environ}
        argv = ["srun", f"--jobid={self._allocation.job}", *commands.AGENT_STEP, "--nodes=1"]
        argv += ["--ntasks=1", f"--nodelist={node}", f"--cpus-per-task={self._allocation.cpus[node]}"]
        mpi = [f"SLURM_MPI_TYPE={env['SLURM_MPI_TYPE']}"] if "SLURM_MPI_TYPE" in env else []
        argv += ["env", "-u", "SLURM_MPI_TYPE", *mpi, *agent_command(sys.executable), folder.path]
        call = LoggedCall(argv)
        process = start_agent(argv, folder, env)
        if process is None:
            call.ended("could not start")
            self._unstarted.append(agent)
        else:
            self._steps[agent] = _Step(process, call)
