"""Commands that name a site with a `login`: where they go, and the files that go ahead of them."""

from __future__ import annotations

import dataclasses
import hashlib
import os
import re
import shlex
import socket
import time
from collections.abc import Callable

from ..base.errors import OutlastError
from ..base.io.records import Json
from ..base.taskid import variables_in
from ..base.text import some_of
from ..client.sites import sites_in
from ..client.sources import Invocation, WorkSource
from ..protocol.plan import Site, Stage
from ..provenance import shell, variables
from ..provenance.files import is_within
from ..recipe.load import build_stages
from ..recipe.sites import find_site, user_file
from ..report.progress import say
from .client import PATIENCE_TO_WATCH, Client
from .commands import RemoteCommand
from .connection import Connection
from .links import Login, Project, RunLink
from .sending.selection import Selection, select
from .sending.upload import Upload, WhenLive
from .terminal import Streams

_REMEMBERED = ("script", "args", "axes")  # of a request, beside its files
# Should that Python be lost, as to a purge of scratch, `status` and `cancel` still work.
_IF_IT_IS_THERE = ("sh", "-c", 'test -x "$0" && exec "$0" "$@"; exec python3 "$@"')
_IN_THE_PROJECT = re.compile(r"[^\s/~$][^\s]*/\S+")  # a `python` such as .venv/bin/python


def project_for(paths: list[str]) -> Project:
    """The one that this folder is in. A new one is this folder, or one above that holds one of these files itself."""
    here, folders = os.getcwd(), [os.path.dirname(_whole(path)) for path in paths]
    return Project.around(here) or Project(min([here, *(each for each in folders if is_within(here, each))], key=len))


def _whole(path: str) -> str:
    """The current folder has no links in its path, so nor must the way to the project."""
    path = os.path.abspath(path)
    if is_within(path, os.getcwd()):
        return path
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


def login_of(site: Site, project: Project) -> Login:
    """Without a `dir`, a project has a folder of its own under the home folder."""
    assert site.login
    mark = hashlib.sha256(os.fsencode(f"{socket.gethostname()}:{project.name}")).hexdigest()[:8]
    earlier = (link.default_dir for link in project.links if link.default_dir)
    usual = next(earlier, "outlast/" + re.sub(r"[^\w.-]+", "_", f"{os.path.basename(project.root)}-{mark}"))
    python = site.python if site.python and not _IN_THE_PROJECT.fullmatch(site.python) else "python3"
    return Login(site.name, site.login, site.dir or usual, python, site.pass_env)


def login_as_edited(project: Project, link: RunLink) -> Login:
    recipes = [path for name in link.site_files[1:] if os.path.exists(path := os.path.join(project.root, name))]
    try:
        site = find_site(link.login.site_name, sites_in(recipes))
    except OutlastError:  # an edit that is half done must not keep anyone from `cancel`
        return link.login
    if not site.login or site.dir != link.given_dir:
        return link.login
    python = link.login.python if _IN_THE_PROJECT.fullmatch(site.python or "") else site.python or "python3"
    return dataclasses.replace(link.login, host=site.login, python=python, pass_env=site.pass_env)


def client_for(site: Site, project: Project, streams: Streams) -> Client:
    return Client(project, login_of(site, project), streams, dataclasses.asdict(site))


def request_of(project: Project, link: RunLink) -> Invocation | None:
    """As the run was last asked for, as far as that decides what is sent. None if it was not started here."""
    if not link.request:
        return None
    request = Invocation(**{key: link.request[key] for key in _REMEMBERED}, on=link.login.site_name)
    request.recipes = [os.path.join(project.root, path) for path in link.request["recipes"]]
    request.commands = link.request["commands"] and os.path.join(project.root, link.request["commands"])
    request.folder, request.cwd = (os.path.join(project.root, each) for each in (link.folder, link.cwd))
    files = [*request.recipes, *filter(None, [request.commands])]
    if gone := [os.path.relpath(path) for path in files if not os.path.exists(path)]:
        raise OutlastError(
            f"{gone[0]} is gone, so outlast cannot tell which files to send. Put it back, or use `outlast run`."
        )
    return request


class RemoteWork:
    """Work that is to be sent to a site, and planned or run there. `others` are more files that the command names."""

    def __init__(self, source: WorkSource, site: Site, others: list[str]) -> None:
        self.source, self.site, request, recipes = source, site, source.request, source.recipes
        lists = [request.commands] if request.commands and request.commands != "-" else []
        own = request.recipes if source.batch_script else [path for path, *_ in (*recipes.own, *recipes.megatron)]
        self.given = [_whole(path) for path in (*own, *lists, *others)]
        self.project, self._others = project_for(self.given), others
        self.folder = self.project.name_of(source.folder)  # of its run
        if os.path.isabs(self.folder) and not os.path.isabs(source.folder):
            raise OutlastError(
                f"--dir: {source.folder} is outside the project. Name a folder in it, or a whole path on {site.login}."
            )

    @property
    def own_python(self) -> str | None:
        """The site's `python`, if that is in the project. `prepare` makes it, so another Python receives the files."""
        return self.site.python if _IN_THE_PROJECT.fullmatch(self.site.python or "") else None

    def run(self, command: RemoteCommand, streams: Streams, when_live: WhenLive, confirm: Callable[[str], None]) -> int:
        client = client_for(self.site, self.project, streams)
        recipes = [self.project.name_of(path) for path in self.given]
        upload = Upload(
            self.project, self._selector(), self.folder, recipes, self.site.prepare, self.own_python, when_live, confirm
        )
        self.project.make_notes()

        def send(connection: Connection) -> str:
            upload.over(connection)
            return connection.welcome.dir

        if self.own_python:
            python = os.path.join(client.do(send, PATIENCE_TO_WATCH), self.own_python)
            client.login = dataclasses.replace(client.login, python=shlex.join([*_IF_IT_IS_THERE, python]))
        else:
            command.before = upload.over
        command.on_first_bookmark = lambda connection: self._remember(client.login, connection.welcome.dir)
        return command.run(client)

    def paths_there(self) -> dict[str, str]:
        """What to write in place of the command's own words for its files and its run folder."""
        request = self.source.request
        words = [*request.recipes, *filter(None, [request.commands, request.folder]), *self._others]
        wholes = {word: _whole(word) for word in words if os.path.isabs(word)}
        return {word: os.path.relpath(path) for word, path in wholes.items() if is_within(path, self.project.root)}

    def _selector(self) -> Callable[[], Selection]:
        stages = self._stages()
        self._warn_of_variables(stages)
        arguments = (os.path.abspath(each) for each in self.source.request.args if not os.path.isabs(each))
        given = [
            *self.given,
            *(path for path in arguments if is_within(path, self.project.root) and os.path.isfile(path)),
        ]
        return lambda: select(self.project.root, given, self.source.recipes, stages)

    def _warn_of_variables(self, stages: list[Stage]) -> None:
        """Of those that are set here and that a script reads, as after `LR=3 outlast run`."""
        script = self.source.batch_script.text if self.source.batch_script else self.source.request.script or ""
        read = set(shell.parse(script).variables) - self.source.request.axes.keys()
        for stage in stages:
            own = {name for product in stage.matrix for name in product}.union(stage.env)
            read |= set(shell.parse(f"{stage.setup}\n{stage.run}").variables) - own
        read |= {name for stage in stages for text in stage.env.values() for name in variables_in(text)}
        lost = sorted(read.intersection(os.environ) - {*self.site.pass_env})
        if lost := [f"${name}" for name in lost if not variables.is_incidental(name)]:
            say(f"Tasks will not get this machine's {some_of(lost)}. To send that, list it in the site's `pass_env`.")

    def _stages(self) -> list[Stage]:
        """Their problems are for the login node to tell, which may have files that this machine lacks."""
        recipes = self.source.recipes
        if recipes.megatron or not recipes.own:
            return []
        site = Site(**dataclasses.asdict(self.site))  # a batch script adds to it
        return build_stages(recipes, site, self.source.request.axes, self._earlier().get("axes", {}), {})

    def _earlier(self) -> Json:
        own = (
            link for link in self.project.links if (link.folder, link.login.site_name) == (self.folder, self.site.name)
        )
        return next((link.request for link in own), {})

    def _remember(self, login: Login, folder_there: str) -> None:
        request, project = self.source.request, self.project
        login = dataclasses.replace(login, dir=folder_there)
        for link in project.links:
            is_replaced = (link.folder, link.login.site_name) == (self.folder, login.site_name)
            if is_replaced and link.login.dir != login.dir:
                say(f"This run was in {link.login.host}:{link.login.dir} before. If it is live there, that goes on.")
        has_a_list = request.commands not in (None, "-")
        remembered = {key: getattr(request, key) for key in _REMEMBERED} | {
            "recipes": [project.name_of(_whole(path)) for path in request.recipes],
            "commands": project.name_of(_whole(request.commands or "")) if has_a_list else None,
            "axes": {key: values for key, values in (self._earlier().get("axes", {}) | request.axes).items() if values},
        }
        cwd = project.name_of(request.cwd)
        link = RunLink(project.name, project.root, login, self.folder, cwd, time.time(), remembered, self.site.dir)
        link.default_dir = None if self.site.dir else login_of(self.site, project).dir
        link.site_files = [user_file(), *(project.name_of(_whole(path)) for path, _, _ in self.source.recipes.own)]
        project.save(link)
