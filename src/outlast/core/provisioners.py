"""The provisioner for each kind of topology."""

from __future__ import annotations

from .batch import BatchProvisioner
from .cluster import ClusterTopology
from .hosts import AllocationProvisioner, HostProvisioner
from .provisioner import Parts, Provisioner
from .remote_hosts import RemoteProvisioner
from .topology import AllocationTopology, RemoteTopology, Topology


def provisioner_for(topology: Topology, parts: Parts, host: str | None) -> Provisioner:
    if isinstance(topology, ClusterTopology):
        return BatchProvisioner(parts, topology, host)
    if isinstance(topology, RemoteTopology):
        return RemoteProvisioner(parts, topology)
    if isinstance(topology, AllocationTopology):
        return AllocationProvisioner(parts, topology)
    return HostProvisioner(parts, topology)
