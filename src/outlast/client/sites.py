"""Sites for the commands that have no recipe of their own, and short ad-hoc runs on them."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence

from ..backends import gateway_for
from ..backends.gateway import Say
from ..base.errors import OutlastError
from ..base.process import procs
from ..protocol.plan import Plan, Site, Stage
from ..recipe.load import read_recipes
from ..recipe.sites import resolve_site
from ..rundir.folder import DEFAULT_PARENT
from . import control
from .target import Target


def sites_in(recipes: Sequence[str]) -> dict[str, Site]:
    if not recipes:
        return {}
    found = read_recipes(list(recipes))
    found.problems.raise_any()
    return found.sites


def surveyed_site(
    on: str, recipes: Sequence[str], say: Say, cpus: int | None = None, options: Sequence[str] = ()
) -> Site:
    site = resolve_site(on, sites_in(recipes), os.getcwd(), cpus, options)
    site.survey = gateway_for(site).survey(say)
    return site


def plan_for(name: str, stages: list[Stage], site: Site) -> Plan:
    session = os.urandom(8).hex()
    return Plan(name, stages, site, session, keep_going=True, request={"digest": session})


def ad_hoc_folder(plan: Plan, parent: str | None) -> str:
    return os.path.join(parent or os.path.join(DEFAULT_PARENT, "ad-hoc"), f"{plan.name}-{plan.session}")


@contextlib.contextmanager
def ad_hoc_run(plan: Plan, parent: str | None, say: Say) -> Iterator[control.Session]:
    """A run in a folder of its own, which is stopped and removed afterwards. It quarantines no node for later runs."""
    if errors := Target(plan.site).check([(stage, stage.resources) for stage in plan.stages], say).errors:
        raise OutlastError(*errors)
    plan.is_ad_hoc, plan.request["asker"] = True, procs.identity(os.getpid())
    path = ad_hoc_folder(plan, parent)
    is_parent_ours = parent is None or not os.path.exists(parent)
    session = control.Session(path, plan.to_json(), say)
    try:
        yield session
    finally:
        control.stop(session.folder)
        shutil.rmtree(session.folder.path, ignore_errors=True)
        if is_parent_ours:
            with contextlib.suppress(OSError):  # another ad-hoc run may be using it
                os.rmdir(os.path.dirname(path))
