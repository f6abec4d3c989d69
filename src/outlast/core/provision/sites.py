"""The topology for each kind of site."""

from __future__ import annotations

from ...base.errors import assert_never
from ...protocol.inventory import BatchCluster, Inventory, OwnJob, RemoteHosts, ThisMachine
from ...protocol.plan import Site
from ..scheduling.topology import LocalTopology, OwnJobTopology, RemoteTopology, Topology
from .batch.cluster import ClusterTopology


def topology_for(site: Site, inventory: Inventory) -> Topology:
    match inventory:
        case ThisMachine():
            return LocalTopology(inventory)
        case RemoteHosts():
            return RemoteTopology(site, inventory.hosts)
        case OwnJob():
            return OwnJobTopology(site, inventory)
        case BatchCluster():
            return ClusterTopology(site, inventory)
        case _:
            assert_never(inventory)
