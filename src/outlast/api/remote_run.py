"""`outlast.run` and `outlast.open` for a run that lives on a login node."""

from __future__ import annotations

import json
import os
from typing import Any

from ..base.errors import OutlastError
from ..base.io.records import Json
from ..client.sources import Invocation
from ..protocol import remote
from ..protocol.plan import Filter
from ..protocol.summary import EXIT_REFUSED
from ..remote.client import PATIENCE_TO_ASK, PATIENCE_TO_WATCH, Client
from ..remote.commands import RemoteCommand
from ..remote.connection import INTERRUPTED
from ..remote.links import Project, RunLink, login_for
from ..remote.sending.upload import WhenLive
from ..remote.starting import RemoteWork
from ..remote.terminal import Streams
from ..rundir.folder import RunFolder
from .run import Run, Task, Values, as_filter

_OF_A_TASK = ("state", "params", "metrics", "dir", "attempts")


class RemoteTask(Task):
    """As it was when its run's `tasks` were read."""

    def __init__(self, run: RemoteRun, fields: Json) -> None:
        self._run, self._fields, self.id = run, fields, fields["id"]

    def _get(self, key: str, default: Any) -> Any:
        return self._fields[key]

    @property
    def exit_code(self) -> int | None:
        return self.attempts[-1]["exit_code"] if self.state in ("succeeded", "failed") else None

    @property
    def log(self) -> str:
        return str(self._run.ask("log", task=self.id))


class RemoteRun(Run):
    """Each attribute is asked for over ssh. `dir` is its folder on that host."""

    def __init__(self, project: Project, link: RunLink, is_of_a_selection: bool = False) -> None:
        self._project, self._link, self._is_of_a_selection = project, link, is_of_a_selection
        self.dir = os.path.join(link.login.dir, link.folder)

    @property
    def state(self) -> str:
        return str(self.ask("state"))

    @property
    def ok(self) -> bool:
        return bool(self.ask("ok", is_of_a_selection=self._is_of_a_selection))

    @property
    def tasks(self) -> list[Task]:
        return [RemoteTask(self, fields) for fields in self.ask("tasks")]

    def stats(self, only: Values | None = None) -> dict[str, Any]:
        return dict(self.ask("stats", only=as_filter(only)))

    def results(self, only: Values | None = None) -> list[dict[str, Any]]:
        return list(self.ask("results", only=as_filter(only)))

    def wait(self) -> Run:
        self.ask("wait")
        return self

    def cancel(self) -> None:
        self.ask("cancel")

    def ask(self, name: str, **arguments: object) -> Any:
        query = remote.Query(self._link.folder, name, arguments)
        client = Client(self._project, login_for(self._project, self._link), Streams(captured=bytearray()))
        patience = PATIENCE_TO_WATCH if name == "wait" else PATIENCE_TO_ASK
        return client.do(lambda connection: connection.request(query), patience)


def answer(folder: str, name: str, arguments: Json) -> object:
    """On the login node, to `RemoteRun.ask`."""
    run = Run(RunFolder.open(folder), arguments.pop("is_of_a_selection", False))
    if name == "tasks":
        return [{key: getattr(task, key) for key in ("id", *_OF_A_TASK)} for task in run.tasks]
    if name == "log":
        return next((task.log for task in run.tasks if task.id == arguments["task"]), "")
    value = getattr(run, name)
    value = value(**arguments) if callable(value) else value
    return None if value is run else value


def run_remotely(work: RemoteWork, wait: bool) -> Run:
    printed, request = bytearray(), work.source.request
    paths = work.paths_there()
    args = [paths.get(arg, arg) for arg in _arguments(request, work.site.name, wait)]
    when_live = WhenLive.WAIT if wait else WhenLive.REFUSE
    code = work.run(RemoteCommand(args, follows=wait), Streams(captured=printed), when_live, _refuse_to_send)
    if code == INTERRUPTED:
        raise KeyboardInterrupt
    if code == EXIT_REFUSED:
        raise OutlastError(*json.loads(printed.splitlines()[-1])["problems"])
    project = Project(work.project.root)
    return RemoteRun(project, next(link for link in project.links if link.folder == work.folder), True)


def _refuse_to_send(question: str) -> None:
    raise OutlastError(f"{question} A program cannot be asked, so send it once with `outlast plan --yes`.")


def _arguments(request: Invocation, on: str, wait: bool) -> list[str]:
    args = ["run", "--json", "--on", on, *([] if wait else ["--detach"])]
    for flag, value in (("--dir", request.folder), ("--cpus", request.cpus), ("--stale", request.stale)):
        args += [] if value is None else [flag, str(value)]
    args += [*_flags("--set", request.axes), *_flags("--only", request.only)]
    for wanted in request.redo:
        args += _flags("--redo", wanted) or ["--fresh"]
    return [*args, "--", *request.recipes]


def _flags(flag: str, wanted: Filter) -> list[str]:
    return [f"{flag}={key}={','.join(map(json.dumps, values))}" for key, values in wanted.items()]
