"""Whether work is for this machine, or for a login node. It imports the rest only for the latter."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from ..base.errors import OutlastError
from ..client.prepare import remembered_request
from ..client.sources import WorkSource
from ..recipe.sites import find_site
from .links import Project

if TYPE_CHECKING:
    from .starting import RemoteWork


def find_remote_work(source: WorkSource, others: list[str] | None = None) -> RemoteWork | None:
    """`others` are more files that the command names."""
    project, problems = Project.around(os.getcwd()), source.recipes.problems
    link = None if source.request.on or project is None else project.link_of(source.folder)
    earlier = (
        link.login.site_name if link else None if source.request.on else remembered_request(source.folder).get("on")
    )
    try:
        site = find_site(source.on(earlier) or "local", source.recipes.sites)
    except OutlastError:
        if link is None:
            return None  # it is told later, along with the recipe's other problems
        problems.raise_any()
        raise
    if not (site.login or link):
        return None
    problems.raise_any()
    if not site.login:
        raise OutlastError(f'{source.folder} last ran on "{earlier}", which has no `login` now. Name a site with --on.')
    from .starting import RemoteWork

    return RemoteWork(source, site, others or [])
