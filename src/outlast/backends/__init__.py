"""A backend obtains agents from a site and reports on them. It never judges a task."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..protocol.plan import Site
    from .base import Backend


def backend_for(site: Site) -> Backend:
    if site.backend == "ssh":
        from .ssh.backend import SshBackend

        return SshBackend(site)
    if site.backend == "slurm" and site.allocation:
        from .slurm.allocation import AllocationBackend

        return AllocationBackend(site)
    if site.backend == "slurm":
        from .slurm.backend import SlurmBackend

        return SlurmBackend(site)
    from .local import LocalBackend

    return LocalBackend(site)
