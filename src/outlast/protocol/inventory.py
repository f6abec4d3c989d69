"""What a site has, as its backend tells the core. Each kind of site gets its own `Topology` and `Provisioner`."""

from collections.abc import Callable
from typing import NamedTuple, Optional, Union


class ThisMachine(NamedTuple):
    """The host that the coordinator is on. Memory is in MB."""

    host: str
    cpus: int
    mem: int
    count_gpus: Callable[[], int]  # asked only if a task wants one, since it can be slow


class RemoteHosts(NamedTuple):
    """Hosts that can go out of reach. Their sizes are known once their agents have said hello."""

    hosts: list[str]


class Allocation(NamedTuple):
    """The nodes of a job of the user's own."""

    job: str
    cpus: dict[str, int]  # by node
    ends_at: Optional[float]


class NodeKind(NamedTuple):
    """Equal nodes of one partition."""

    nodes: frozenset[str]
    cpus: int
    mem: int
    gpus: dict[str, int]  # by type
    limit: Optional[float]  # on a job's time
    preemptible: bool


class Offer(NamedTuple):
    """What jobs with certain options can have."""

    kinds: list[NodeKind]
    seconds: Optional[float]  # if the options themselves set a time


class BatchCluster(NamedTuple):
    """Nodes that are had by queueing for them."""

    scheduler: str  # its name, for messages
    nodes: frozenset[str]
    max_array: int  # 0 where there are no arrays
    offer: Callable[[tuple[str, ...], Optional[str]], Offer]  # given a site's options, and the host a task is pinned to


Inventory = Union[ThisMachine, RemoteHosts, Allocation, BatchCluster]
