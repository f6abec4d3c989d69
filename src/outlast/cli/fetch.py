from __future__ import annotations

import dataclasses
import os

import click

from ..base.errors import OutlastError
from ..base.text import plural, some_of
from ..protocol import remote
from ..remote.client import PATIENCE_TO_ASK, Client
from ..remote.connection import Connection
from ..remote.fetching.download import Download, Fetched
from ..remote.links import Project, RunLink, login_for
from ..remote.terminal import Streams
from ..report.progress import say
from ..rundir.folder import RunFolder
from .forwarding import linked_run
from .shared import Filter, dir_option, json_option, only_option, open_run, print_json, print_lines

_MOST_NAMED = 10


@click.command()
@click.argument("task", required=False)
@only_option
@click.option("--path", "paths", multiple=True, metavar="PATH", help="This file or folder of the project. Repeatable.")
@dir_option
@json_option
def fetch(task: str | None, only: Filter, paths: tuple[str, ...], folder: str | None, as_json: bool) -> int:
    """Bring back a run's outputs and merge targets, or one task's folder, from a login node or from SSH hosts.

    A file that was changed here is never replaced. Exits 1 if any file was not brought.

    \b
    Examples:
      outlast fetch
      outlast fetch --only stage=train
      outlast fetch 'lr=1e-4,seed=2'
      outlast fetch --path results
    """
    if (task is not None) + bool(only) + bool(paths) > 1:
        raise OutlastError("Name one task, for its folder; or several with --only, for their outputs; or a --path.")
    if linked := linked_run(folder):
        root, result = _from_a_login_node(*linked, task, only, paths)
    elif paths:
        raise OutlastError("--path is for a run on a login node. For SSH hosts, list the files under `outputs`.")
    else:
        root, result = _from_ssh_hosts(open_run(folder), task, only)

    def shown(names: list[str]) -> list[str]:
        return [os.path.relpath(os.path.join(root, name)) for name in names]

    failed = dict(zip(shown(list(result.failed)), result.failed.values(), strict=True))
    result = Fetched(shown(result.fetched), shown(result.unchanged), shown(result.kept), failed)
    if as_json:
        print_json(dataclasses.asdict(result))
    else:
        print_lines([_headline(result)])
    _tell_what_is_left(result)
    return int(bool(result.kept or result.failed))


def _from_a_login_node(
    project: Project, link: RunLink, task: str | None, only: Filter, paths: tuple[str, ...]
) -> tuple[str, Fetched]:
    download, names = Download(project.root), [project.name_of(path) for path in paths]
    if any(name == os.curdir or os.path.isabs(name) for name in names):
        raise OutlastError("--path: name a file or a folder within the project, as in --path results.")

    def work(connection: Connection) -> list[str]:
        if names:
            products = remote.Products([remote.Product(connection.welcome.dir, name, name) for name in names], [])
        else:
            products = remote.Products.from_json(connection.request(remote.ListProducts(link.folder, task, only)))
        download.over(connection, remote.ListFiles(products.items))
        return products.notes

    for note in Client(project, login_for(project, link), Streams()).do(work, PATIENCE_TO_ASK):
        say(note)
    return project.root, download.result


def _from_ssh_hosts(run: RunFolder, task: str | None, only: Filter) -> tuple[str, Fetched]:
    from ..remote.fetching.products import products_of
    from ..remote.fetching.ssh_hosts import fetch_from_hosts
    from ..store.history import History

    history = History(run)
    plan = history.state.plan
    if not plan.site.is_remote:
        say(f"{run.shown} ran on {plan.site.name}, so its files are here already.")
        return os.curdir, Fetched()
    root = os.path.commonpath([plan.request.get("cwd", os.getcwd()), *(stage.folder for stage in plan.stages)])
    download, products = Download(root), products_of(history, root, task, only)
    fetch_from_hosts(download, plan.site, run, products.items)
    for note in products.notes:
        say(note)
    return root, download.result


def _headline(result: Fetched) -> str:
    if not (result.fetched or result.unchanged or result.kept or result.failed):
        return "No task that has succeeded has `outputs` or a merge target to fetch. Name other files with --path."
    names = f": {some_of(result.fetched)}" if result.fetched else ""
    rest = f" Already up to date: {len(result.unchanged):,}." if result.unchanged else ""
    return f"Fetched {plural(len(result.fetched), 'file')}{names}.{rest}"


def _tell_what_is_left(result: Fetched) -> None:
    if result.kept:
        say(
            f"Not replaced, since changed or made here: {some_of(result.kept, _MOST_NAMED)}. To get the run's, move "
            "yours away and fetch again."
        )
    by_reason: dict[str, list[str]] = {}
    for name, why in result.failed.items():
        by_reason.setdefault(why, []).append(name)
    for why, names in by_reason.items():
        say(f"Not fetched: {some_of(names, _MOST_NAMED)}: {why}.")
