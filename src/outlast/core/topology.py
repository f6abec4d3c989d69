"""All that the core knows of a site."""

from __future__ import annotations

from collections.abc import Collection

from ..protocol.plan import Stage
from ..protocol.resources import Resources


class Topology:
    """A fixed set of nodes, any of which may run anything. Backends refine it."""

    gangs_share_a_job = False

    def __init__(self, nodes: Collection[str] = ()) -> None:
        self.node_names = nodes

    def pool(self, stage: Stage, size: Resources) -> str:
        """Tasks run only on agents that were ordered for their pool."""
        return ""

    def eligible(self, stage: Stage, size: Resources) -> Collection[str]:
        """The site's nodes that could run such a task, held or not."""
        if size.host:
            return [size.host] if size.host in self.node_names else []
        return self.node_names

    def ceiling(self, stage: Stage, size: Resources) -> tuple[int | None, float | None]:
        """The most memory and time that such a task could be given."""
        return None, None
