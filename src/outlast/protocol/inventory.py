"""What a site has, as its backend tells the core. Each kind of site gets its own `Topology` and `Provisioner`."""

from collections.abc import Callable
from typing import NamedTuple, Optional, Union

from .resources import Capacity, Resources


class ThisMachine(NamedTuple):
    """The host that the coordinator is on. Memory is in MB."""

    host: str
    cpus: int
    mem: int
    count_gpus: Callable[[], int]  # asked only if a task wants one, since it can be slow


class RemoteHosts(NamedTuple):
    """Hosts that can go out of reach. Their sizes are known once their agents have said hello."""

    hosts: list[str]


class OwnJob(NamedTuple):
    """The nodes of a job of the user's own."""

    job: str
    cpus: dict[str, int]  # by node
    ends_at: Optional[float]


class NodeKind(NamedTuple):
    """Equal nodes of one partition."""

    nodes: frozenset[str]
    cpus: int
    mem: Optional[int]  # None where the site does not count it
    gpus: dict[str, int]  # by type
    limit: Optional[float]  # on a job's time
    preemptible: bool
    is_exclusive: bool = False  # a job gets a whole node, however little it asks for
    default_mem: Optional[int] = None  # of a job that names none, where that is the same for every size


class SizeOptions:
    """What the user's own options for the scheduler say of a job's size. Here they say nothing."""

    gpus = 0  # that every job holds on each node
    sets_memory = False

    def within(self, node: Capacity) -> Capacity:
        """The most of a node that a job can have."""
        return node

    def applied_to(self, asked: Capacity) -> Capacity:
        """What to ask for, and expect, where the tasks need this much."""
        return asked

    def conflict(self, size: Resources, job_nodes: int) -> Optional[str]:
        """Names the option that keeps such a task from running in a job of up to that many nodes, if one does."""
        return None


class Offer(NamedTuple):
    """What jobs with certain options can have."""

    kinds: list[NodeKind]
    seconds: Optional[float]  # if the options themselves set a time
    size_options: SizeOptions = SizeOptions()


class Maintenance(NamedTuple):
    """No job may run on these nodes from `begins`, which is in seconds since the epoch."""

    begins: float
    nodes: frozenset[str]


class BatchCluster(NamedTuple):
    """Nodes that are had by queueing for them. All of this is a hint: only the scheduler's answers are sure."""

    scheduler: str  # its name, for messages
    nodes: frozenset[str]  # empty if the scheduler does not say
    max_array: int  # 0 where there are no arrays
    # Given a site's options, the host that a task is pinned to, and the partitions that dry runs were sent to.
    offer: Callable[[tuple[str, ...], Optional[str], tuple[str, ...]], Offer]
    time_limits: tuple[float, ...] = ()  # that some jobs have beside their partition's
    maintenance: tuple[Maintenance, ...] = ()
    has_prolog: bool = False  # so a job may be running long before its agent is
    busy_nodes: frozenset[str] = frozenset()  # that were running a job when the run began


Inventory = Union[ThisMachine, RemoteHosts, OwnJob, BatchCluster]
