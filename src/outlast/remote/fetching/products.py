"""What a run has made, and where each thing belongs on the user's machine."""

from __future__ import annotations

import os
from collections.abc import Iterator

from ...agent.launch.places import TASK_DIR
from ...base.errors import OutlastError
from ...base.taskid import substitute
from ...base.text import plural
from ...client.filters import check_filter_in_run
from ...core.graph.selection import select
from ...core.state.records import SUCCEEDED, StageState
from ...core.views.summary import stale_by_stage, stale_notes
from ...formats.urls import is_url
from ...protocol.plan import Filter
from ...protocol.remote import ListProducts, Product, Products
from ...provenance.files import is_within
from ...rundir.folder import RunFolder
from ...store.attempt_files import task_dir
from ...store.history import History
from ..ledger import FETCHED


def products_of_a_copy(root: str, request: ListProducts) -> Products:
    return products_of(History(RunFolder.open(request.run)), root, request.task, request.only)


def products_of(history: History, root: str, task: str | None, only: Filter) -> Products:
    """Their targets are from `root`, the project's folder."""
    finder, state = _Finder(history, root), history.state
    if task is not None:
        return Products([finder.task_folder(history.find(task))], [])
    if only:
        check_filter_in_run("--only", only, state)
    chosen = select(state, only)
    done = [each for each in chosen if state.status[each] == SUCCEEDED]
    items = [product for each in done for product in finder.outputs(each)]
    if not state.plan.site.is_remote:  # there, merges are made on this machine
        for stage in dict.fromkeys(state.stage_of[each] for each in done):
            items += finder.merged(stage, set(done))
    notes = stale_notes(state, stale_by_stage(state))
    if len(done) < len(chosen):
        notes.append(f"Only {len(done):,} of {plural(len(chosen), 'task')} have succeeded. The others are left out.")
    return Products(list({each.target: each for each in items}.values()), notes)


class _Finder:
    """Paths are as the run's coordinator sees them."""

    def __init__(self, history: History, root: str) -> None:
        self._history, self._state, self._root = history, history.state, root
        self._aside = os.path.join(FETCHED, os.path.basename(history.folder.path))

    def task_folder(self, task: int) -> Product:
        folder = task_dir(self._history.folder, self._state, task)
        if folder is None:
            raise OutlastError(
                f"{self._state.ids[task]} has no task folder. Fetch its `outputs` with --only, or files with --path."
            )
        return self._product(task, self._root, folder)

    def outputs(self, task: int) -> Iterator[Product]:
        spec = self._state.spec(task)
        if spec.outputs:
            values = self._state.params(task) | {TASK_DIR: task_dir(self._history.folder, self._state, task) or ""}
            workdir = substitute(spec.workdir or "", values)
            for path in (substitute(text, values) for text in spec.outputs):
                yield self._product(task, spec.folder, path if path.startswith("~") else os.path.join(workdir, path))

    def merged(self, stage: StageState, done: set[int]) -> Iterator[Product]:
        """A merge target comes with any one of its shards."""
        sets = {self._state.details_of(task).get("set", 0) for task in done.intersection(stage.members)}
        targets = [each["merge"] for place, each in enumerate(stage.shard_sets) if place in sets and stage.merged]
        targets += [target for target, export in stage.exports.items() if export.attempt and export.task in done]
        for target in filter(None, targets):
            if not is_url(target):
                yield Product(self._root, target, self._target_of(os.path.normpath(target)))

    def _product(self, task: int, folder: str, path: str) -> Product:
        attempts = self._history.attempts(task) if self._state.plan.site.is_remote else []
        whole = os.path.normpath(os.path.join(folder, os.path.expanduser(path)))
        return Product(folder, path, self._target_of(whole), attempts[-1].node if attempts else "")

    def _target_of(self, path: str) -> str:
        run = self._history.folder.path
        if is_within(path, run):
            return os.path.join(self._aside, os.path.relpath(path, run))
        if is_within(path, self._root):
            return os.path.relpath(path, self._root)
        return os.path.join(self._aside, "elsewhere", path.lstrip("/"))
