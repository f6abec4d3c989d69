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
    if project and link is None:
        _refuse_a_near_miss(source, project)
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


def _refuse_a_near_miss(source: WorkSource, project: Project) -> None:
    """Or work that is meant for the cluster would start on this machine, over the files that were fetched."""
    request = source.request
    site_name, _, name = (request.folder or "").partition(":")
    if name and any(link.login.site_name == site_name for link in project.links):
        raise OutlastError(f"--dir names a folder here. To run {name} on {site_name}, use --on {site_name} instead.")
    recipes = [project.name_of(path) for path in request.recipes]
    if not recipes or request.on or request.folder or os.path.exists(source.folder):
        return
    for link in project.links:
        if link.request["recipes"] == recipes:
            remedy = "This is another run, so name its site with --on."
            if os.path.basename(link.folder) == source.name:
                folder = os.path.relpath(os.path.join(project.root, link.folder))
                remedy += f" Add --dir {folder} to go on with that one."
            raise OutlastError(f'{request.recipes[0]} last ran on "{link.login.site_name}". {remedy}')
