"""Where an attempt's files are. The methods here use the user's paths, so they are called from a `FileJob`."""

from __future__ import annotations

import contextlib
import os
import shutil

from ...base.io.file_jobs import Note
from ...protocol.body import Map
from ..launch.environment import SCRIPT_COPY, Environment
from ..launch.places import TASK_DIR, Times, declared_outputs, times_of
from ..launch.work import Work


class AttemptFiles:
    """Each path is empty if the attempt has no such file."""

    def __init__(self, work: Work) -> None:
        self._work = work
        self.folder = self.task_dir = self.metrics = self.input = ""
        self.output, self.output_name = "", work.extras.output  # the second is what it is published as
        self.upload = ""  # the folder in which an SSH host may ask for its shard
        self.resubmissions = ""  # the folder in which a batch script passes things on to its next job
        self.script = ""  # if it has one to itself
        self.variables: dict[str, str] = {}  # for a worker's order, which names the files by these
        self.old_outputs: dict[str, Times] = {}  # the times of those that were there before it
        self.is_afresh = False  # it takes nothing from its task's folder

    @property
    def declared_outputs(self) -> list[str]:
        return declared_outputs(self._work.stage.spec.outputs, {**self._work.params, TASK_DIR: self.task_dir})

    @property
    def all_outputs(self) -> list[str]:
        return [os.path.join(self.folder, path) for path in (*self.declared_outputs, self.output) if path]

    def make(self, environment: Environment) -> dict[str, str]:
        """Returns the paths, by the variables that name them."""
        work = self._work
        if work.extras.split and environment.is_remote:
            self.upload = environment.folder.upload(work.name)
        paths = environment.make_files(work, work.name, self.upload or None)
        self.metrics, self.output = paths["OUTLAST_METRICS"], paths.get("OUTLAST_OUTPUT", "")
        self.input = paths.get("OUTLAST_INPUT") or paths.get(SCRIPT_COPY, "")
        return paths

    def note_what_is_there(self, note: Note) -> None:
        """In its task's folder, and of its `outputs`. Those of an attempt that it resumes are its own."""
        spec = self._work.stage.spec
        saves = spec.checkpoint or spec.body.has_own_job  # perhaps elsewhere than in its folder
        resumes = self._work.extras.has_progress and bool(saves or isinstance(spec.body, Map))
        if self.task_dir:
            self.is_afresh = not (resumes and saves) and self.has_an_empty_task_dir()
        for name in self.declared_outputs if spec.outputs and not resumes else ():
            note(os.path.join(self.folder, name))
            self.old_outputs |= times_of(self.folder, [name])

    def has_an_empty_task_dir(self) -> bool:
        try:
            with os.scandir(self.task_dir) as entries:
                return next(entries, None) is None
        except OSError:
            return False

    def remove(self) -> None:
        """Those that only this attempt needed."""
        for path in (self.input, self.output):
            if path:
                shutil.rmtree(os.path.dirname(path), ignore_errors=True)
        if self.script:
            with contextlib.suppress(OSError):
                os.unlink(self.script)
        if self.upload:
            shutil.rmtree(self.upload, ignore_errors=True)
