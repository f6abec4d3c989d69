"""Whether the nodes see the project's copy. It is asked once, before the first run's jobs."""

from __future__ import annotations

import os

from ...backends.slurm.visibility import nodes_that_lack
from ...base.errors import OutlastError
from ...protocol.plan import Site
from ...protocol.programs import code_root
from ...rundir.project_copy import ProjectCopy

_ASKED = "nodes-asked"


def check_nodes_see_the_copy(site: Site) -> None:
    """Where that cannot be told at once, the run's own first jobs show it."""
    copy = ProjectCopy.around(os.getcwd())
    if copy is None or site.backend != "slurm" or copy.read(_ASKED):
        return
    if nodes := nodes_that_lack(code_root(), site.options):
        raise OutlastError(
            f"The nodes cannot see {copy.root} ({' and '.join(nodes)} were tried), so the run has not started. Give "
            "the site a `dir` on a filesystem that the nodes share."
        )
    copy.write(_ASKED, {"site": site.name})
