"""Slurm, as the batch driver sees a scheduler."""

from __future__ import annotations

import dataclasses
import functools
import getpass
import math
import os
import sys
from collections.abc import Callable

from ...protocol.backend import (
    JobEnd,
    JobPhase,
    JobRef,
    JobRequest,
    JobStatus,
    OverQuota,
    QueueUnavailable,
    Rejected,
    RequeueJob,
    SubmitAnswer,
)
from ...rundir.folder import RunFolder
from ..batch.scheduler import EndedJob, Program, Requeueing, RunAgents, RunStandby, job_mark, job_name
from . import client, commands, replies
from .options import clusters_in, option_value

SACCT_SECONDS = 5.0
_NO_JOBS_ALLOWED = (
    "Slurm allows you no job at all with these options, which is how some sites report a missing or spent account. "
    "Put a valid --account, or another --qos, in the site's `options`; `sacctmgr show assoc user=$USER` lists yours."
)


class SlurmScheduler:
    """A `Scheduler` for one user's jobs. Paths in a site's options are from `workdir`."""

    name = "Slurm"

    def __init__(self, workdir: str, user: int, oom_kills_step: bool = False) -> None:
        self._workdir, self._user, self._oom_kills_step = workdir, user, oom_kills_step

    def submit(self, request: JobRequest, program: Program) -> SubmitAnswer:
        folder, name = program.folder, job_name(program.folder, program.token, request.label)
        if isinstance(program, RunAgents):
            agents = folder.agent(program.token).path
            argv = commands.sbatch(request, name, commands.console_pattern(agents, request.is_array))
            if self._oom_kills_step and not request.is_verbatim:  # all of an agent's tasks are in one step
                argv.append("--oom-kill-step=0")
            script = commands.agent_script(request, sys.executable, agents)
        else:
            argv = [*commands.sbatch(request, name, commands.output_pattern(folder.coordinator_log)), *_when(program)]
            script = commands.standby_script(sys.executable, folder, program.token)
        ask = functools.partial(client.call, argv, script, self._workdir)
        return judge_quota(ask(), ask, request, self._user)

    def list_jobs(self, folder: RunFolder, cluster: str | None) -> dict[str, JobStatus] | QueueUnavailable:
        reply = client.call(commands.squeue(cluster, self._user))
        if reply.code:
            return QueueUnavailable(reply.words, is_for_good=reply.code == client.NOT_FOUND)
        jobs = replies.parse_queue(reply.out, job_mark(folder))
        doubtful = [key for key, job in jobs.items() if job.reason == replies.TOO_FEW_NODES]
        if doubtful and replies.unusable_nodes(client.call(commands.node_states(cluster)).out):
            words = f"too few of the partition's nodes are in service ({replies.TOO_FEW_NODES})"
            jobs |= {key: dataclasses.replace(jobs[key], phase=JobPhase.PENDING, explanation=words) for key in doubtful}
        return jobs

    def explain_ends(self, folder: RunFolder, jobs: list[EndedJob], cluster: str | None) -> list[JobEnd]:
        """sacct is asked only how a job that left the queue unseen had ended, and need not answer."""
        states: dict[str, str] = {}
        if unseen := [job.id for job in jobs if job.id and not job.state]:
            reply = client.call(commands.sacct(unseen, cluster), deadline=SACCT_SECONDS)
            states = replies.parse_sacct(reply.out, job_mark(folder))
        return [replies.job_end(job.state or states.get(job.id or "", ""), job.console) for job in jobs]

    def cancel(self, ids: list[str], cluster: str | None) -> None:
        client.call(commands.scancel(ids, cluster))

    def exclude(self, ids: list[str], nodes: tuple[str, ...], options: tuple[str, ...], cluster: str | None) -> bool:
        return client.call(commands.exclude(ids, nodes, options, cluster)).code == 0

    def requeue(self, folder: RunFolder, job: JobRef, order: RequeueJob) -> Requeueing:
        assert job.id is not None
        shown, mark = client.call(commands.show_job(job.id, job.cluster)), job_mark(folder)
        found = replies.parse_job(shown.out, mark)
        if found and found.restarts <= order.restarts:
            asked = client.call(commands.requeue(job.id, job.cluster))
            shown = client.call(commands.show_job(job.id, job.cluster))
            found = replies.parse_job(shown.out, mark)
            if found and found.restarts <= order.restarts:
                is_refused = asked.error is replies.ErrorKind.REFUSED and found.phase is not JobPhase.COMPLETING
                return Requeueing(is_over=is_refused, refusal=asked.words if is_refused else "")
        if found is None:
            is_gone = shown.code in (0, client.NOT_FOUND) or replies.NO_SUCH_JOB in shown.err
            return Requeueing(is_over=is_gone, refusal="Slurm no longer knows that job" if is_gone else "")
        if found.phase is JobPhase.PENDING:
            if order.exclude:
                self.exclude([job.id], order.exclude, order.options, job.cluster)
            client.call(commands.start_soon(job.id, job.cluster))
        return Requeueing(is_over=found.phase is not JobPhase.COMPLETING)

    def own_job_id(self) -> str | None:
        # An array's last element has the array's own id, and that would name all of its elements.
        element = [os.environ.get(f"SLURM_ARRAY_{part}_ID") for part in ("JOB", "TASK")]
        return "_".join(filter(None, element)) or os.environ.get("SLURM_JOB_ID")


def _when(standby: RunStandby) -> list[str]:
    if standby.after is None:
        return [f"--begin=now+{math.ceil(standby.delay)}"]
    same_cluster = [f"--clusters={standby.after.cluster}"] if standby.after.cluster else []
    return [f"--dependency=afterany:{standby.after.id}", *same_cluster]


def judge_quota(
    reply: replies.Reply, ask_again: Callable[[], replies.Reply], request: JobRequest, user: int
) -> SubmitAnswer:
    """What sbatch's reply means. A quota of the user's own that is full while nothing counts against it is zero."""
    answer = replies.submit_answer(reply, request.is_array)
    is_own_quota = isinstance(answer, OverQuota) and not any(word in reply.err for word in ("Grp", "PerAccount"))
    if not is_own_quota or request.jobs > 1 or not _nothing_counts(reply, request, user):
        return answer
    answer = replies.submit_answer(ask_again(), request.is_array)  # a job may have ended just before we looked
    if isinstance(answer, OverQuota) and _nothing_counts(reply, request, user):
        return Rejected(answer.words, _NO_JOBS_ALLOWED)
    return answer


def _nothing_counts(refusal: replies.Reply, request: JobRequest, user: int) -> bool:
    """Whether the user has no job in the queue; or, for a limit of one account, none of that account."""
    queues = [client.call(commands.accounts_in_queue(cluster, user)) for cluster in clusters_in(request.options)]
    if not queues or any(queue.code for queue in queues):
        return False
    accounts = {line.strip().lower() for queue in queues for line in queue.out.splitlines()}
    if not accounts or "Assoc" not in refusal.err:
        return not accounts
    own = option_value(request.options, "--account", "-A") or os.environ.get("SBATCH_ACCOUNT")
    own = own or client.call(commands.default_account(getpass.getuser()), deadline=SACCT_SECONDS).out.strip()
    return bool(own) and own.lower() not in accounts
