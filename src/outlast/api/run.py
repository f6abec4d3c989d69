"""Recipes from Python: start a run, or open one."""

from __future__ import annotations

import os
import shlex
import threading
from collections.abc import Iterable, Mapping
from typing import Any

from ..base.errors import OutlastError
from ..client import control
from ..client.liveness import Liveness
from ..client.prepare import prepare
from ..client.review import check_answer
from ..client.sources import Invocation, WorkSource
from ..core.graph.selection import select
from ..protocol.plan import Filter
from ..remote.links import Project, choose_link
from ..remote.routing import find_remote_work
from ..report.plain import status_lines
from ..report.progress import say
from ..report.results import results, shown_tasks
from ..report.stats import stats
from ..report.tasks import task_json
from ..rundir.folder import RunFolder
from ..store.history import History

Path = str | os.PathLike[str]
Values = Mapping[str, object]


class Records:
    """A run's history, which a pool's thread keeps fresh while the program reads it."""

    def __init__(self, history: History) -> None:
        self.lock = threading.RLock()
        self.history = history
        self.is_live = True


class Task:
    """One task of a run or a pool."""

    def __init__(self, records: Records, task_id: str, number: int | None = None) -> None:
        self._records = records
        self._number = number  # None until the run has taken it in
        self.id = task_id

    def __repr__(self) -> str:
        return f"<Task {self.id} {self.state}>"

    def _get(self, key: str, default: Any) -> Any:
        """A field of its JSON; or `default`, until the run has taken it in."""
        records = self._records
        with records.lock:
            return default if self._number is None else task_json(records.history, self._number, records.is_live)[key]

    @property
    def state(self) -> str:
        """waiting, running, succeeded, failed, skipped or pruned."""
        return str(self._get("state", "waiting"))

    @property
    def params(self) -> dict[str, str]:
        return dict(self._get("params", {}))

    @property
    def metrics(self) -> dict[str, Any]:
        return dict(self._get("metrics", {}))

    @property
    def dir(self) -> str | None:
        """Its $OUTLAST_TASK_DIR, if it has one."""
        folder: str | None = self._get("dir", None)
        return folder

    @property
    def attempts(self) -> list[dict[str, Any]]:
        """As in `outlast status --json --tasks`."""
        return list(self._get("attempts", []))

    @property
    def exit_code(self) -> int | None:
        """Of its last attempt, once it has succeeded or failed."""
        with self._records.lock:
            return self.attempts[-1]["exit_code"] if self.state in ("succeeded", "failed") else None

    @property
    def log(self) -> str:
        """What its latest attempt has printed so far."""
        with self._records.lock:
            history = self._records.history
            attempts = [] if self._number is None else history.attempts(self._number)
            logs = history.logs(attempts[-1]) if attempts else []
        return b"".join(chunk for log in logs for chunk in log.chunks()).decode(errors="replace")


class Run:
    """A run folder. Each attribute shows how things stand when it is read."""

    def __init__(self, folder: RunFolder, is_of_a_selection: bool = False) -> None:
        self._folder = folder
        self._liveness = Liveness(folder)
        self._records: Records | None = None
        self._is_of_a_selection = is_of_a_selection  # it came from `run`, which may have been asked for only a part
        self.dir = folder.path

    def __repr__(self) -> str:
        return f"<Run {self.dir} {self.state}>"

    @property
    def state(self) -> str:
        """running, succeeded, failed or stopped."""
        return str(self._liveness.summary().state)

    @property
    def ok(self) -> bool:
        """Whether it has ended, and all that was asked for succeeded."""
        summary = self._liveness.summary()
        return (summary.exit_code_of_selection if self._is_of_a_selection else summary.exit_code) == 0

    @property
    def tasks(self) -> list[Task]:
        records = self._fresh()
        return [Task(records, records.history.state.ids[task], task) for task in select(records.history.state, {})]

    def stats(self, only: Values | None = None) -> dict[str, Any]:
        """As `outlast stats --json` prints them."""
        records = self._fresh()
        return stats(records.history, as_filter(only), records.is_live)

    def results(self, only: Values | None = None) -> list[dict[str, Any]]:
        """The rows of `outlast results`, each flat: `id`, its parameters, `state`, its metrics and `code`."""
        records = self._fresh()
        with records.lock:
            rows = results(records.history, shown_tasks(records.history.state, as_filter(only)), records.is_live)
            return [row.flat() for row in rows]

    def wait(self) -> Run:
        for _ in control.watch(self._folder, say):
            pass
        return self

    def cancel(self) -> None:
        control.stop(self._folder)

    def _fresh(self) -> Records:
        is_live = self.state == "running"
        records = self._records = self._records or Records(History(self._folder))
        with records.lock:
            records.history.refresh()
            records.is_live = is_live
        return records


def run(
    recipe: Path,
    on: str | None = None,
    *,
    dir: Path | None = None,
    only: Values | None = None,
    set: Values | None = None,
    redo: Values | None = None,
    cpus: int | None = None,
    wait: bool = True,
    stale: str | None = None,
    fresh: bool = False,
) -> Run:
    """Run a recipe, as `outlast run` does. Failed tasks show in `ok`; bad input raises OutlastError.

    `only`, `set` and `redo` map a key to a value or a list of values. `stale` is "rerun" or "keep". Without it,
    OutlastError is raised where the command would ask.
    """
    request = Invocation([os.fspath(recipe)], folder=os.fspath(dir) if dir else None, on=on, cpus=cpus)
    request.axes, request.only, request.redo = as_filter(set), as_filter(only), [as_filter(redo)] if redo else []
    request.redo += [{}] if fresh else []
    request.stale = check_answer("run", stale)
    source = WorkSource(request)
    if work := find_remote_work(source):
        from .remote_run import run_remotely

        return run_remotely(work, wait)
    prepared = prepare(source, say)
    session = control.Session(prepared.folder, prepared.plan.to_json(), say, code=prepared.code)
    try:
        session.start(may_wait=wait)
        summary = session.wait_until_under_way()
        if wait:
            for latest in session.follow():
                summary = latest
    except KeyboardInterrupt:
        if session.is_ours:
            control.stop(session.folder)
        raise
    control.raise_if_refused(summary)
    is_well = summary.state in ("running", "succeeded")
    told = summary.notes if is_well else status_lines(summary, f" --dir {shlex.quote(session.folder.shown)}")
    for line in [*prepared.warnings, *told]:
        say(line)
    return Run(session.folder, is_of_a_selection=True)


def open(dir: Path | None = None) -> Run:
    """Open a run, live or ended. The default is the newest under ./.outlast."""
    project = Project.around(os.getcwd())
    if project and (link := choose_link(project, os.fspath(dir) if dir else None)):
        from .remote_run import RemoteRun

        return RemoteRun(project, link)
    return Run(RunFolder.open(os.fspath(dir)) if dir else RunFolder.newest())


def as_filter(values: Values | None) -> Filter:
    if isinstance(values, str):
        raise OutlastError(f'"{values}" is text, but a mapping is wanted here, such as {{"lr": ["1e-4", "3e-4"]}}.')
    return {key: _texts(value) for key, value in (values or {}).items()}


def _texts(value: object) -> list[str]:
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [str(each) for each in value]
    return [str(value)]
