"""All that the driver needs of a batch scheduler."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from ...protocol.backend import (
    JobEnd,
    JobPhase,
    JobRef,
    JobRequest,
    JobStatus,
    QueueUnavailable,
    RequeueJob,
    SubmitAnswer,
)
from ...rundir.folder import RunFolder

_LONGEST_LABEL = 40
_AGAIN = " again "  # between a key and the id of a second job that has it
# The higher, the less likely that a job holds its agent. Any other phase counts as 0.
_ORDER_OF_PHASES = {JobPhase.PENDING: 1, JobPhase.COMPLETING: 2, JobPhase.ENDED: 3}


class RunAgents(NamedTuple):
    """An agent on each node of each job. Their folders are named as `JobRequest.keys` and `agents_of` name them."""

    folder: RunFolder
    token: str


class RunStandby(NamedTuple):
    """A coordinator that waits for the lease to be vacant. It starts after that job, or else the delay."""

    folder: RunFolder
    token: str
    after: JobRef | None
    delay: float


Program = RunAgents | RunStandby


class EndedJob(NamedTuple):
    """What is known of a job that is over. Its `state` is empty if it has left the queue."""

    id: str | None
    state: str
    console: bytes


class Requeueing(NamedTuple):
    """How far the requeueing of a job has got."""

    is_over: bool  # or else it is to be asked for again, as while the job's last start is still ending
    refusal: str = ""


class Scheduler(Protocol):
    """An adapter: it puts a question and translates the answer. It keeps no state, decides nothing and never raises.

    Its methods may take minutes, and are called on several threads at once.
    """

    name: str

    def submit(self, request: JobRequest, program: Program) -> SubmitAnswer:
        """The job is named by `job_name`, and starts again only if the request says that it may."""

    def list_jobs(self, folder: RunFolder, cluster: str | None) -> dict[str, JobStatus] | QueueUnavailable:
        """The run's jobs by key, with those that have just ended. Use `by_key` for a key that has two."""

    def explain_ends(self, folder: RunFolder, jobs: list[EndedJob], cluster: str | None) -> list[JobEnd]:
        """One for each job."""

    def cancel(self, ids: list[str], cluster: str | None) -> None:
        """The next poll of the queue shows whether it worked."""

    def exclude(self, ids: list[str], nodes: tuple[str, ...], options: tuple[str, ...], cluster: str | None) -> bool:
        """Replace the nodes that pending jobs keep off, beyond those in their options. Whether that worked."""

    def requeue(self, folder: RunFolder, job: JobRef, order: RequeueJob) -> Requeueing:
        """It is only called for a job that may be requeued, and is safe to repeat."""

    def own_job_id(self) -> str | None:
        """Of the job that this process runs in, as `cancel` takes it."""


def job_mark(folder: RunFolder) -> str:
    """What comes before the token in the name of each of the run's jobs."""
    return f"outlast-{folder.id}-"


def job_name(folder: RunFolder, token: str, label: str) -> str:
    """The run's name comes first, since a queue's listing shows only a few letters."""
    label = re.sub(r"[^\w.+-]+", "_", label)[:_LONGEST_LABEL]
    return f"{label}.{job_mark(folder)}{token}" if label else job_mark(folder) + token


def by_key(jobs: Iterable[tuple[str, JobStatus]]) -> dict[str, JobStatus]:
    """A job can be submitted twice. The one more likely to hold the agent gets the key, and the other a longer one."""
    found: dict[str, JobStatus] = {}
    for key, job in sorted(jobs, key=lambda each: _ORDER_OF_PHASES.get(each[1].phase, 0)):
        is_another = key in found and found[key].id != job.id
        found.setdefault(f"{key}{_AGAIN}{job.id}" if is_another else key, job)
    return found


def key_of(listed: str) -> str:
    """The key without what `by_key` may have added."""
    return listed.partition(_AGAIN)[0]
