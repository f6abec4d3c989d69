"""The topology for each kind of site."""

from __future__ import annotations

from ..base.errors import assert_never
from ..protocol.inventory import Allocation, BatchCluster, Inventory, RemoteHosts, ThisMachine
from ..protocol.plan import Site
from .cluster import ClusterTopology
from .topology import AllocationTopology, LocalTopology, RemoteTopology, Topology


def topology_for(site: Site, inventory: Inventory) -> Topology:
    match inventory:
        case ThisMachine():
            return LocalTopology(inventory)
        case RemoteHosts():
            return RemoteTopology(site, inventory.hosts)
        case Allocation():
            return AllocationTopology(site, inventory)
        case BatchCluster():
            return ClusterTopology(site, inventory)
        case _:
            assert_never(inventory)
