"""The parts of an agent that running attempts takes."""

from __future__ import annotations

from typing import NamedTuple

from ...base.clock import Clock
from ...base.io.file_jobs import FileThreads
from ...base.process.ownership import Children
from ..attempts.allocator import Allocator
from ..attempts.capture import Logs
from ..attempts.matchers import Matchers
from ..backlog import Backlog
from ..helpers import Helpers
from ..launch.containers import Containers
from ..launch.environment import Environment
from ..mailbox import Mailbox
from ..node.scratch import Scratch
from ..node.share import Share
from ..poller import Poller
from ..schedulers.job import Job
from ..schedulers.registry import node_name
from ..workers.launcher import WorkerLauncher
from ..workers.pool import WarmSlots

IDLE_SLOTS_PER_CPU = 2  # so that two stages can take turns


class AgentParts(NamedTuple):
    """An agent has one of each."""

    clock: Clock
    job: Job
    share: Share  # as it was at the start
    allocator: Allocator
    environment: Environment
    backlog: Backlog
    mailbox: Mailbox
    logs: Logs
    poller: Poller
    threads: FileThreads
    children: Children
    helpers: Helpers
    containers: Containers
    warm_slots: WarmSlots

    @classmethod
    def make(cls, job: Job, backlog: Backlog, scratch: Scratch, clock: Clock) -> AgentParts:
        setup, share, poller, children = job.setup, job.share(), Poller(), Children()
        allocator = Allocator(share, job.gpu_numbers())
        environment = Environment(job, backlog.folder, scratch, node_name(setup.node), share)
        helpers = Helpers(children, scratch, environment.base, clock)
        launcher = WorkerLauncher(environment, setup, backlog.folder)
        logs, containers = Logs(backlog, Matchers(children, poller, environment)), Containers(helpers)
        most_idle = IDLE_SLOTS_PER_CPU * share.cpus
        return cls(
            clock=clock,
            job=job,
            share=share,
            allocator=allocator,
            environment=environment,
            backlog=backlog,
            mailbox=Mailbox(backlog, setup, clock),
            logs=logs,
            poller=poller,
            threads=FileThreads(poller.wake),
            children=children,
            helpers=helpers,
            containers=containers,
            warm_slots=WarmSlots(allocator, launcher, poller, logs, containers, most_idle, setup.idle),
        )
