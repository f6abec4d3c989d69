"""What a kind of site must provide: a `Gateway` that anyone may ask questions, and a `Backend` for a coordinator."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import NamedTuple

from ..base.background import Workers
from ..base.clock import Clock
from ..base.io.records import Json
from ..base.io.retry import NFS_DELAY
from ..protocol.backend import BackendCommand, JobRequest, Observation, Rejected, TryLater, WouldTake
from ..protocol.inventory import Inventory
from ..protocol.plan import Site
from ..rundir.folder import RunFolder

Say = Callable[[str], None]


class Context(NamedTuple):
    """All that a backend gets from its coordinator."""

    folder: RunFolder
    lease: int
    host: str | None  # the agent or standby job that started this coordinator, if one did
    clock: Clock
    workers: Workers


class Backend(ABC):
    """Obtains agents from a site and reports on them. It knows nothing of tasks, and never blocks."""

    @abstractmethod
    def observe(self) -> list[Observation]:
        """What has happened since the last call."""

    @property
    def has_plans(self) -> bool:
        """Whether the next `execute` will submit or cancel something, even if it is given no commands."""
        return False

    @abstractmethod
    def execute(self, commands: list[BackendCommand]) -> None:
        """Called after each `observe`, with or without commands.

        Whatever led to them, or followed from the observations, is in the journal, and the lease was ours after that.
        """

    def mail_was_sent(self, agent: str) -> None:  # noqa: B027 (most agents read their inbox themselves)
        """Before the next `execute`."""

    def leave(self) -> None:  # noqa: B027 (most have nothing to do)
        """The coordinator's last act, after it has given up its lease."""


class Remains(NamedTuple):
    """What the journal of a run without a coordinator says is left of it."""

    agents: list[str]  # ordered or up
    departed: list[str]  # the last few
    awaits_agents: bool
    clusters: frozenset[str | None]


class Gateway(ABC):
    """The way to one site. It keeps no state."""

    cache_seconds = NFS_DELAY  # for which a file written on a node may be hidden from the coordinator

    def __init__(self, site: Site) -> None:
        self.site = site

    @property
    def signals_all(self) -> bool:
        """Whether preemption signals every process of a job, and not only the first of each step."""
        return True

    @property
    def binds_cpus(self) -> bool:
        """Whether the site can bind a step to cores."""
        return False

    @property
    def kill_wait(self) -> float | None:
        """Seconds from the TERM with which the site ends a job to its KILL."""
        return None

    @property
    def memory_key(self) -> str | None:
        """Under which its bad nodes are remembered, if they are."""
        return None

    def nodes_out_of_service(self) -> dict[str, str]:
        """Those that take no work now, each with the site's reason."""
        return {}

    @abstractmethod
    def survey(self, say: Say) -> Json:
        """Ask the site about its nodes. The answer is frozen into the plan, as `site.survey`."""

    @abstractmethod
    def inventory(self) -> Inventory:
        """What that answer means."""

    @abstractmethod
    def connect(self, context: Context) -> Backend:
        """For the coordinator that holds the lease."""

    @abstractmethod
    def has_successors(self, folder: RunFolder, remains: Remains) -> bool:
        """Whether any agent or job is left that will start a new coordinator."""


class BatchGateway(Gateway):
    """The way to a site whose inventory is a `BatchCluster`."""

    @abstractmethod
    def describe(self, request: JobRequest) -> str:
        """The command that would submit it."""

    @abstractmethod
    def dry_run(self, request: JobRequest, nodes: Collection[str], say: Say) -> WouldTake | Rejected | TryLater:
        """`TryLater` if there is no telling while some of these nodes are down. Some limits show only in the queue."""
