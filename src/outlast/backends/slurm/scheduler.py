"""Slurm, as the batch driver sees a scheduler."""

from __future__ import annotations

import math
import os
import sys

from ...protocol.backend import JobEnd, JobRequest, JobStatus, QueueUnavailable, SubmitAnswer
from ...protocol.folder import RunFolder
from ..batch.scheduler import EndedJob, Program, RunAgents, job_name
from . import client, commands, replies

SACCT_SECONDS = 5.0


class SlurmScheduler:
    """A `Scheduler` for one user's jobs. Paths in a site's options are from `workdir`."""

    name = "Slurm"

    def __init__(self, workdir: str, user: int) -> None:
        self._workdir = workdir
        self._user = user

    def submit(self, request: JobRequest, program: Program) -> SubmitAnswer:
        folder, name = program.folder, job_name(program.folder, program.token)
        if isinstance(program, RunAgents):
            agents = folder.agent(program.token).path
            argv = commands.sbatch(request, name, commands.output_pattern(agents, request.is_array))
            script = commands.agent_script(request, sys.executable, agents)
        else:
            when = (
                f"--dependency=afterany:{program.after}" if program.after else f"--begin=now+{math.ceil(program.delay)}"
            )
            argv = [*commands.sbatch(request, name, folder.coordinator_log.replace("%", "%%")), when]
            script = commands.standby_script(sys.executable, folder.path, program.token)
        return replies.submit_answer(client.call(argv, script, self._workdir), request.is_array)

    def list_jobs(self, folder: RunFolder, cluster: str | None) -> dict[str, JobStatus] | QueueUnavailable:
        reply = client.call(commands.squeue(cluster, self._user))
        if reply.code:
            return QueueUnavailable(reply.words, is_for_good=reply.code == client.NOT_FOUND)
        return replies.parse_queue(reply.out, job_name(folder))

    def explain_ends(self, folder: RunFolder, jobs: list[EndedJob], cluster: str | None) -> list[JobEnd]:
        """sacct is asked only how a job that left the queue unseen had ended, and need not answer."""
        states: dict[str, str] = {}
        if unseen := [job.id for job in jobs if job.id and not job.state]:
            reply = client.call(commands.sacct(unseen, cluster), deadline=SACCT_SECONDS)
            states = replies.parse_accounts(reply.out, job_name(folder))
        return [replies.job_end(job.state or states.get(job.id or "", ""), job.console) for job in jobs]

    def cancel(self, ids: list[str], cluster: str | None) -> None:
        client.call(commands.scancel(ids, cluster))

    def own_job_id(self) -> str | None:
        # An array's last element has the array's own id, and that would name all of its elements.
        element = [os.environ.get(f"SLURM_ARRAY_{part}_ID") for part in ("JOB", "TASK")]
        return "_".join(filter(None, element)) or os.environ.get("SLURM_JOB_ID")
