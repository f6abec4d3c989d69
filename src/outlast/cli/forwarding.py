"""Handing the command that was typed to the login node on which its run lives."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from ..base.errors import OutlastError
from ..base.io.records import Json
from ..remote.links import Project, RunLink, choose_link, login_for
from ..report.progress import say
from .shared import confirm, laptop

if TYPE_CHECKING:
    from ..client.sources import WorkSource
    from ..remote.commands import RemoteCommand
    from ..remote.starting import RemoteWork

_REPORTS = ("html_file", "junit_file", "csv_file", "yaml_file", "junit")  # the options that name a file to write
_FOLLOWERS = ("run", "retry", "wait")
_NOT_REPEATED = ("shell", "each", "doctor", "drill", "clean")  # after a lost connection


def linked_run(given: str | None) -> tuple[Project, RunLink] | None:
    """The run that this --dir means, if that lives on a login node."""
    project = None if laptop() else Project.around(os.getcwd())
    link = project and choose_link(project, given)
    return (project, link) if project and link else None


def forward_if_linked(project: Project, context: click.Context) -> None:
    """For a command that acts on a run. If it forwards that, it does not return."""
    given = context.params.get("folder")
    if context.params.get("on") or not (link := choose_link(project, given)):
        return
    from ..remote.client import Client
    from ..remote.terminal import Streams

    args = _with_dir(sys.argv[1:], project, link, given) if given or context.info_name != "clean" else sys.argv[1:]
    streams = Streams(is_interactive=context.info_name == "shell")
    context.exit(_command(context, args).run(Client(project, login_for(project, link), streams)))


def runs_on_login_nodes() -> Iterator[Json]:
    """For `ls`: the user's runs on each host that this project has used."""
    project = None if laptop() else Project.around(os.getcwd())
    if project is None:
        return
    from ..remote.client import Client
    from ..remote.commands import RemoteCommand
    from ..remote.terminal import Streams

    logins = (login_for(project, link) for link in reversed(project.links))
    for login in {each.host: each for each in logins}.values():
        printed = bytearray()
        try:
            RemoteCommand(["ls", "--json"]).run(Client(project, login, Streams(captured=printed)))
        except OutlastError as error:
            say(f"The runs on {login.host} are left out. {error}")
            continue
        yield from (run | {"login": login.host} for run in json.loads(printed)["runs"])


def forward_to_a_site(on: str, recipe: str | None = None) -> int | None:
    """For a command that names a site, and needs none of the project's files. None if that site has no `login`."""
    if laptop():
        return None
    from ..client.sites import sites_in
    from ..recipe.sites import find_site

    if not (site := find_site(on, sites_in([recipe] if recipe else []))).login:
        return None
    from ..remote.starting import client_for, project_for
    from ..remote.terminal import Streams

    args = _without(sys.argv[1:], "--recipe") if recipe else sys.argv[1:]  # the site's keys go along
    return _command(click.get_current_context(), args).run(client_for(site, project_for([]), Streams()))


def forward_work(source: WorkSource, others: list[str] | None = None) -> int | None:
    """For a command that takes a recipe or the like, and perhaps `others` files. None if it is for this machine."""
    from ..remote.routing import find_remote_work

    if laptop() or not (work := find_remote_work(source, others)):
        return None
    paths, args = work.paths_there(), []
    for arg in sys.argv[1:]:
        flag, equals, value = arg.partition("=") if arg.startswith("--") else ("", "", arg)
        args.append(flag + equals + paths.get(value, value))
    # Were it left to remember the site, a login node that has lost the run would do the work itself.
    return _send_and_run(work, args if source.request.on else [args[0], f"--on={work.site.name}", *args[1:]])


def forward_a_retry(given: str | None, on: str | None) -> int | None:
    """None if its run is on this machine."""
    if not (found := linked_run(given)):
        return None
    from ..client.sources import WorkSource
    from ..remote.client import Client
    from ..remote.routing import find_remote_work
    from ..remote.starting import request_of
    from ..remote.terminal import Streams

    project, link = found
    if on not in (None, link.login.site_name):
        raise OutlastError(f"--on: {link.folder} lives on {link.login.host}. To run elsewhere, use `outlast run --on`.")
    args, request = _with_dir(sys.argv[1:], project, link, given), request_of(project, link)
    if request is None:  # it was started there, and so goes by the files there
        return _command(click.get_current_context(), args).run(Client(project, login_for(project, link), Streams()))
    if not (work := find_remote_work(WorkSource(request))):
        raise OutlastError(f'{link.folder} lives on {link.login.host}, but "{request.on}" no longer has that `login`.')
    return _send_and_run(work, args)


def _send_and_run(work: RemoteWork, args: list[str]) -> int:
    from ..client.launch import discard
    from ..remote.sending.upload import WhenLive
    from ..remote.terminal import Streams

    discard()
    context = click.get_current_context()
    params, command = context.params, _command(context, args)
    when_live = WhenLive.SEND if params.get("now") else WhenLive.WAIT if command.follows else WhenLive.REFUSE
    if context.info_name == "plan":
        work.site.prepare = work.site.prepare if work.own_python else None
    return work.run(command, Streams(), when_live, lambda question: confirm(question, params["yes"]))


def _command(context: click.Context, args: list[str]) -> RemoteCommand:
    from ..remote.commands import RemoteCommand

    params: Json = context.params
    is_a_follower = context.info_name in _FOLLOWERS and not params.get("detach")
    return RemoteCommand(
        args,
        reports=[params[name] for name in _REPORTS if params.get(name)],
        follows=bool(is_a_follower or params.get("follow") or params.get("watch")),
        is_repeatable=context.info_name not in _NOT_REPEATED,
    )


def _with_dir(args: list[str], project: Project, link: RunLink, given: str | None) -> list[str]:
    folder = link.folder if os.path.isabs(link.folder) else os.path.relpath(os.path.join(project.root, link.folder))
    name, *rest = _without(args, "--dir") if given else args
    return [name, f"--dir={folder}", *rest]


def _without(args: list[str], option: str) -> list[str]:
    """It is there, with its value."""
    place = next(place for place, arg in enumerate(args) if arg.partition("=")[0] == option)
    return args[:place] + args[place + (2 if args[place] == option else 1) :]
