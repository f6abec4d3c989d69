"""The kinds of site. Each provides what `gateway` asks for, and none knows of the core."""

from __future__ import annotations

from ..protocol.plan import Site
from .gateway import Gateway


def gateway_for(site: Site) -> Gateway:
    """Each is imported only when it is used, so that a run starts fast."""
    if site.backend == "ssh":
        from .ssh.backend import SshGateway

        return SshGateway(site)
    if site.backend == "slurm" and site.allocation:
        from .slurm.own_job import OwnJobGateway

        return OwnJobGateway(site)
    if site.backend == "slurm":
        from .slurm.gateway import SlurmGateway

        return SlurmGateway(site)
    from .local import LocalGateway

    return LocalGateway(site)
