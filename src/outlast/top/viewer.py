"""Makes pictures of runs. While nothing happens it reads only the lease and the summary."""

from __future__ import annotations

import functools
import shlex
import time
from collections.abc import Sequence

from ..base.errors import OutlastError
from ..base.io.records import Json
from ..base.taskid import as_flags, params_of
from ..base.text import printable
from ..client.liveness import Liveness
from ..core.graph.selection import flags_for
from ..protocol.summary import Summary
from ..report.plain import best_lines, headline, situation
from ..report.progress import Pace
from ..report.results import results
from ..report.why import task_story
from ..rundir.folder import RunFolder
from ..store.history import History
from . import other_lists, task_list
from .pictures import Page, Picture, Plot, Row, View

LOG_BYTES = 1 << 16
POLL_EVERY, RUNS_EVERY = 0.9, 5.0  # so that no key, however often it is pressed, reads the filesystem


class Viewer:
    """It keeps the run that it was last asked about."""

    def __init__(self) -> None:
        self._run: _OpenRun | None = None
        self._runs: tuple[float, list[Row]] = (-RUNS_EVERY, [])

    def picture(self, view: View) -> Picture:
        """A run that cannot be read gives a picture that says so, since that may pass."""
        picture = Picture(view.folder)
        try:
            if view.page is Page.RUNS:
                picture.header = ["Your runs. Enter opens one."]
                _show_list(picture, view, other_lists.RUN_COLUMNS, self._listed_runs())
            else:
                if self._run is None or self._run.given != view.folder:
                    self._run = _OpenRun(view.folder)
                self._run.fill(picture, view)
        except (OutlastError, OSError) as error:
            self._run, picture.header = None, [f"{view.folder} cannot be read: {error}"]
        picture.header, picture.text = [_one_line(line) for line in picture.header], printable(picture.text)
        picture.rows = [Row(row.key, row.state, list(map(_one_line, row.cells))) for row in picture.rows]
        return picture

    def _listed_runs(self) -> list[Row]:
        if time.monotonic() - self._runs[0] > RUNS_EVERY:
            self._runs = time.monotonic(), other_lists.run_rows()
        return self._runs[1]


@functools.cache
def _viewer_for_a_laptop() -> Viewer:
    return Viewer()


def answer(view: Json) -> Json:
    """On a login node, where one process answers for as long as the connection lasts."""
    return _viewer_for_a_laptop().picture(View.from_json(view)).to_json()


class _OpenRun:
    """One run, and what has been read of it."""

    def __init__(self, given: str) -> None:
        self.given, self._folder = given, RunFolder.open(given)
        self._liveness, self._history = Liveness(self._folder), History(self._folder)
        self._tasks, self._pace = task_list.TaskList(self._history), Pace()
        self._summary, self._polled_at, self._version = self._liveness.summary(), time.monotonic(), 0
        self._seen_at: object = None  # the place in the journal that the summary had at the last refresh

    def fill(self, picture: Picture, view: View) -> None:
        summary = self._refresh()
        picture.folder, picture.is_live, picture.is_held = self._folder.shown, summary.is_live, summary.held
        pace = self._pace.describe(summary, time.monotonic()) if summary.is_live and not summary.held else ""
        picture.header = [headline(summary), *filter(None, [pace]), *summary.problems, *situation(summary)]
        picture.header += best_lines(summary)
        if view.page is Page.NODES:
            _show_list(picture, view, other_lists.NODE_COLUMNS, other_lists.node_rows(self._history.state, summary))
        elif view.page is Page.TASKS:
            self._show_tasks(picture, view, summary)
        elif view.selected is not None and int(view.selected) < len(self._history.state.ids):
            self._name_task(picture, int(view.selected))
            self._show_task(picture, view.page, int(view.selected), summary)

    def _refresh(self) -> Summary:
        if time.monotonic() - self._polled_at >= POLL_EVERY:
            self._summary, self._polled_at = self._liveness.summary(), time.monotonic()
            seen_at = self._summary.position, self._summary.is_live, self._summary.counts
            if seen_at != self._seen_at:
                self._seen_at, self._version = seen_at, self._version + self._history.refresh()
        return self._summary

    def _show_tasks(self, picture: Picture, view: View, summary: Summary) -> None:
        tasks = self._tasks.in_order(view.search, self._version)
        shown = _window(picture, view, tasks, None if view.selected is None else int(view.selected))
        picture.columns, picture.rows = task_list.COLUMNS, self._tasks.rows(list(tasks[shown]), summary)
        if tasks:
            self._name_task(picture, tasks[picture.place])

    def _name_task(self, picture: Picture, task: int) -> None:
        state, stage = self._history.state, self._history.state.stage_of[task]
        picture.selected, picture.task = str(task), _one_line(state.ids[task])
        flags: str | None = as_flags("--only", state.ids[task])
        if len({frozenset(product) for product in stage.spec.matrix}) > 1:  # others may have its values, and more
            own, ids = params_of(state.ids[task]), (state.ids[each] for each in stage.members if each != task)
            flags = flags_for(stage.spec, [own], list(map(params_of, ids)))
        picture.task_flags = shlex.split(flags) if flags else None

    def _show_task(self, picture: Picture, page: Page, task: int, summary: Summary) -> None:
        history = self._history
        if page is Page.WHY:
            picture.text = "\n".join(task_story(history, task, summary, f" --dir {shlex.quote(self._folder.shown)}"))
        elif page is Page.CURVES:
            (result,) = results(history, [task], summary.is_live)
            curves = ((name, curve["points"]) for name, curve in result.curves.items())
            picture.plots = [Plot(_one_line(name), points) for name, points in curves if points]
            picture.text = "" if picture.plots else "It has no curve. That takes a metric that is reported twice."
        elif attempts := history.attempts(task):
            logs = history.logs(attempts[-1])
            tails = [log.tail(LOG_BYTES // len(logs)).decode(errors="replace") for log in logs]
            titled = (f"On {log.node}:\n{tail}" for log, tail in zip(logs, tails, strict=True))
            picture.text = ("\n".join(titled) if len(logs) > 1 else tails[0]).rstrip() or "It has printed nothing."
        else:
            picture.text = "It has not started."


def _show_list(picture: Picture, view: View, columns: list[str], rows: list[Row]) -> None:
    words = view.search.lower().split()
    rows = [row for row in rows if all(word in " ".join(row.cells).lower() for word in words)]
    picture.columns, picture.rows = columns, rows[_window(picture, view, [row.key for row in rows], view.selected)]
    picture.selected = rows[picture.place].key if rows else None


def _window(picture: Picture, view: View, keys: Sequence[object], selected: object) -> slice:
    """Places the cursor, and returns the page of rows that it is on."""
    place = keys.index(selected) if selected is not None and selected in keys else 0
    picture.place, picture.total = max(0, min(place + view.move, len(keys) - 1)), len(keys)
    first = picture.place - picture.place % max(1, view.height)
    return slice(first, first + view.height)


def _one_line(text: str) -> str:
    return " ".join(printable(text).replace("\t", " ").split("\n"))
