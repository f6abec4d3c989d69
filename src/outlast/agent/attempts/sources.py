"""The files and variables that one attempt is made from: as they were before it started, and once it has ended."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from typing import NamedTuple

from ...base.io.file_jobs import Note
from ...base.taskid import substitute, variables_in
from ...protocol.body import BatchScript
from ...protocol.provenance import SPOILED, Manifest
from ...provenance import files, variables
from ...provenance.inputs import InputFiles, MissingInputError, Pattern, left_out_of, tracked_inputs
from ...provenance.scan import Scan, TaskPlace
from ..launch.places import declared_outputs
from ..launch.work import Work
from ..staging.copies import paths_read_from_needs
from .write_counts import WriteCount, WriteCounts


class _Untouched(NamedTuple):
    """A file before the attempt, as far as it takes to tell afterwards whether it has been written."""

    stamp: files.Stamp
    writes: WriteCount


class Sources:
    """Its methods read the user's files, so they are called from a `FileJob`."""

    def __init__(self, work: Work, place_of: Callable[[Work], TaskPlace], counts: WriteCounts) -> None:
        self._work, self._place_of, self._counts = work, place_of, counts
        self._project = work.stage.spec.folder
        self._files: dict[str, tuple[files.Stamp, str]] = {}  # each one's stamp and digest
        self._absent: list[str] = []
        self._inputs: dict[str, tuple[list[str], str]] = {}  # each one's small files and digest
        self._untouched: dict[str, _Untouched] = {}
        self.of_script: list[Manifest] = []
        self.of_inputs: list[Manifest] = []
        self.spoiled: list[Manifest] = []
        self.written: list[str] = []
        self.names_no_file = False  # its script does not, nor could it if more files were there
        self.needs_keys: set[str] = set()  # of the paths in $OUTLAST_NEEDS that its script and programs may use
        self._has_looked_again = False

    @functools.cached_property
    def _place(self) -> TaskPlace:
        return self._place_of(self._work)

    @property
    def has_files(self) -> bool:
        return bool(self._files or self._absent or self._inputs)

    @property
    def inputs_version(self) -> str:
        """It changes when the meaning of an input does."""
        return " ".join(digest.rpartition(":")[2] for _, digest in self._inputs.values())

    def read_script(self, site_setup: str, note: Note) -> Scan:
        work = self._work
        scan = Scan(self._place, declared_outputs(work.stage.spec.outputs, self._place.values), note)
        scan.add_script(text := _whole_text(work, site_setup))
        self.names_no_file = not scan.considered
        texts = [text.encode(errors="replace"), *(file.content for file in scan.code.values())]
        self.needs_keys = paths_read_from_needs(texts)
        self._absent, names = scan.absent, _from_outside(work, scan.variables)
        for path, file in (scan.code | scan.settings).items():
            self._files[path] = file.stamp, file.digest
            self._watch(path, file.stamp)
        # Apart, since tasks that each have settings of their own mostly share their code.
        parts = [(self._digests(scan.code), names), (self._digests(scan.settings), [])]
        self.of_script = [Manifest.of(digests, {}, read) for digests, read in parts if digests or read]
        return scan

    def copy_script_of(self, other: Sources) -> None:
        """In place of `read_script`, where that would find the same."""
        self._files, self._absent, self.of_script = other._files, other._absent, other.of_script
        self.names_no_file, self.needs_keys = other.names_no_file, other.needs_keys
        self._untouched = {path: other._untouched[path] for path in other._files if path in other._untouched}

    def read_inputs(self, note: Note) -> None:
        """Raises MissingInputError."""
        for text in tracked_inputs(self._work.stage.spec):
            found = self._input(text, note)
            for path, stamp in found.small.items():
                self._watch(path, stamp)
            self._inputs[text] = list(found.small), found.digest
        if self._inputs:
            self.of_inputs = [Manifest.of({}, {text: digest for text, (_, digest) in self._inputs.items()}, [])]

    def look_again(self, note: Note) -> None:
        """A file that has changed meanwhile may have been read in either version, even if it is put back later."""
        if self._has_looked_again:
            return
        self._has_looked_again = True
        rewritten = [path for path in self._files if self._is_file_rewritten(path, note)]
        inputs = [text for text in self._inputs if self._is_input_rewritten(text, note)]
        if rewritten or inputs:
            names = [files.name_in(self._project, path) for path in rewritten]
            self.spoiled = [Manifest.of(dict.fromkeys(names, SPOILED), dict.fromkeys(inputs, SPOILED), [])]
        for path in self._absent:
            note(path)
            if os.path.isfile(path):
                self.written = [*self.written, files.name_in(self._project, path)]

    def _digests(self, found: dict[str, files.FileVersion]) -> dict[str, str]:
        return {files.name_in(self._project, path): self._files[path][1] for path in sorted(found)}

    def _input(self, text: str, note: Note) -> InputFiles:
        place = self._place
        note(os.path.join(place.workdir, substitute(text, place.values)))
        left_out = left_out_of(self._work.stage.spec, place.run_folder)
        return InputFiles([Pattern.of(text, place.values)], place.workdir, left_out)

    def _watch(self, path: str, stamp: files.Stamp) -> None:
        """Python files go by their digests alone. They are saved often, and read once, mostly as the task starts."""
        if not path.endswith(".py"):
            self._untouched[path] = _Untouched(stamp, self._counts.of(path))

    def _may_have_been_put_back(self, path: str) -> bool:
        """For a file whose content is as it was."""
        before = self._untouched.get(path)
        if before is None or files.stamp_now(path) == before.stamp:
            return False
        return not self._counts.was_written_at_most_once(path, before.writes)

    def _is_file_rewritten(self, path: str, note: Note) -> bool:
        note(path)
        stamp, digest = self._files[path]
        if files.stamp_now(path) == stamp or (now := files.read(path)) is None:
            return False
        return not now.agrees_with(digest) or self._may_have_been_put_back(path)

    def _is_input_rewritten(self, text: str, note: Note) -> bool:
        small, digest = self._inputs[text]
        with contextlib.suppress(MissingInputError, FileNotFoundError):  # a task may use its input up
            return not self._input(text, note).agree_with(digest) or any(map(self._may_have_been_put_back, small))
        return False


def _whole_text(work: Work, site_setup: str) -> str:
    """The script, and as more lines of it whatever else may name a file."""
    spec = work.stage.spec
    wrap = work.extras.wrap or spec.wrap
    arguments = [*spec.body.args, spec.body.input] if isinstance(spec.body, BatchScript) else []
    if not (site_setup or spec.env or wrap or arguments or spec.service):
        return work.script
    values = [f"{name}=${name}" for name in spec.env]
    lines = [site_setup, " ".join([":", *values, *arguments]), " ".join(wrap), work.script]
    return "\n".join([*lines, spec.service["run"]] if spec.service else lines)


def _from_outside(work: Work, names: set[str]) -> list[str]:
    """Those of the variables that come from the user's environment, with any that `env` is made from."""
    own = set(work.extras.wrap_values) | (set() if work.extras.literal else work.params.keys())
    outside = set()
    for name, value in work.stage.spec.env.items():
        outside.update(set(variables_in(value)) - own)
        own.add(name)
    return sorted(name for name in outside | (names - own) if not variables.is_incidental(name))
