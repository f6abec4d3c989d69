"""What `--on` names."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence

from ..backends.slurm import current_job
from ..base.errors import OutlastError, did_you_mean
from ..base.io.records import Json
from ..protocol.plan import Site
from ..rundir.project_copy import ProjectCopy
from .syntax import document, grammar
from .syntax.document import Node, Problems
from .syntax.fields import record

_SHORTEST_LOST_AFTER = 2  # seconds
_BATCH_BACKENDS = ("slurm",)  # each is also a site that needs no definition
_ONLY_FOR = {
    _BATCH_BACKENDS: ("mode", "nodes_per_job", "time", "stages"),
    ("ssh",): ("hosts",),
    (*_BATCH_BACKENDS, "local"): ("login",),
}


def user_file() -> str:
    return os.path.join(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "outlast", "sites.yaml")


def build_sites(values: Json, node: Node | None, folder: str, problems: Problems) -> dict[str, Site]:
    sites = {}
    for name, keys in values.items():
        assert node is not None
        place, path = node.get(name) or node, f"sites.{name}"
        for backends, own in _ONLY_FOR.items():
            allowed = " or ".join(f"`backend: {backend}`" for backend in backends)
            for key in own:
                if key in keys and keys["backend"] not in backends:
                    remedy = "A cluster's login node goes in `login`." if key == "hosts" else "Remove it."
                    problems.add(place.at_key(key), path, f"`{key}` is only for {allowed}. {remedy}")
        for key in ("dir", "prepare") if keys["backend"] == "ssh" else ("dir", "prepare", "pass_env", "python"):
            if key in keys and place.get("login") is None:
                allowed = (
                    "a site with `login`" if key in ("dir", "prepare") else "`backend: ssh`, or a site with `login`"
                )
                problems.add(place.at_key(key), path, f"`{key}` is only for {allowed}. Add `login`, or remove it.")
        if keys["backend"] == "ssh" and place.get("hosts") is None:
            problems.add(place, path, "`hosts` is missing. Add it, such as `hosts: n[1-4]`.")
        options = [option for each in (keys, *keys.get("stages", {}).values()) for option in each.get("options", ())]
        if keys["backend"] == "slurm" and (complaint := grammar.check_sbatch_options(options)):
            problems.add(place.at_key("options"), path, complaint)
        if "lost_after" in keys and keys["lost_after"] < _SHORTEST_LOST_AFTER:
            problems.add(
                place.at_key("lost_after"),
                path,
                f"`lost_after` is so short that sound nodes would seem lost. Write {_SHORTEST_LOST_AFTER}s or more.",
            )
        sites[name] = Site(name=name, folder=folder, **keys)
    return sites


def _user_sites() -> dict[str, Site]:
    path, problems = user_file(), Problems()
    if not os.path.exists(path):
        return {}
    root = document.load(path, problems)
    if root.get("sites") is None and not root.is_null:  # the `sites:` line may be left out
        root = Node({"sites": root}, root.file, root.line)
    values = record({"sites": grammar.SITES}).read(root, "", problems) or {}
    sites = build_sites(values.get("sites", {}), root.get("sites"), os.path.dirname(path), problems)
    problems.raise_any()
    return sites


def find_site(on: str, own: dict[str, Site], folder: str = ".") -> Site:
    """A recipe's own sites come first, then the user's. Either may redefine `local` and `slurm`.

    In a project that a laptop has sent, the site that it was sent to is this machine's, and so has no `login`.
    """
    copy = ProjectCopy.around(os.getcwd())
    if copy is None or (sent := copy.sites().get(on)) is None:
        return own.get(on) or _site_named(on, list(own), folder)
    site = own.get(on) or dataclasses.replace(Site(**sent), folder=folder)
    return dataclasses.replace(site, login=None, dir=None, prepare=None)


def _site_named(on: str, others: list[str], folder: str) -> Site:
    backend, _, place = on.partition(":")
    try:
        if on.startswith("ssh:"):
            return Site(on, backend, hosts=grammar.parse_hosts(place), folder=folder)
        if on.startswith("slurm:"):
            return Site(on, backend, login=grammar.parse_login(place), folder=folder)
    except ValueError as error:
        raise OutlastError(f"--on {on}: {error}") from None
    known = {name: Site(name, name, folder=folder) for name in ("local", *_BATCH_BACKENDS)} | _user_sites()
    if on not in known:
        hint = did_you_mean(on, [*known, *others, "ssh:HOSTS", "slurm:HOST"])
        raise OutlastError(f'--on: there is no site "{on}" in the recipe or in {user_file()}. {hint}')
    return known[on]


def resolve_site(
    on: str, own: dict[str, Site], folder: str, cpus: int | None = None, options: Sequence[str] = ()
) -> Site:
    """For work that this machine is to coordinate."""
    site = find_site(on, own, folder)
    if site.login:
        raise OutlastError(
            f'A run on "{on}" lives on {site.login}, and this one would live here. For an `Executor` or a '
            "`Pool`, log in there, and run the program with a site that has no `login`, such as `slurm`. For a recipe, "
            f"use `outlast run --on {on}`."
        )
    if cpus is not None and cpus < 1:
        raise OutlastError(f"cpus={cpus} leaves nothing to run on. Give 1 or more.")
    _check_added_options(options, site)
    site.cpus, site.options = cpus or site.cpus, [*site.options, *options]
    if site.backend == "slurm" and site.mode == "auto" and not (site.options or site.stages):
        site.allocation = current_job()
    return site


def _check_added_options(options: Sequence[str], site: Site) -> None:
    """Those of --option."""
    if options and site.is_local:
        raise OutlastError(f'--option is for sbatch or ssh, and the site "{site.name}" uses neither. Add --on.')
    if site.backend == "slurm" and (complaint := grammar.check_sbatch_options([*site.options, *options])):
        raise OutlastError(f"--option: {complaint}")
