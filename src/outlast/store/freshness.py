"""Which results and progress were made from files that have changed since. `core.reconcile` decides what follows."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..agent.launch.places import TASK_DIR, declared_outputs, workdir_of
from ..base.compact.spans import ranges_of, to_spans
from ..base.io.retry import exists, may_pass
from ..base.text import plural
from ..core.reconcile.staleness import OUTPUT_GONE
from ..core.state.provenance import NOTHING, Provenance
from ..core.state.records import SUCCEEDED, StageState
from ..core.state.run import RunState
from ..protocol.body import Map
from ..protocol.plan import Stage, TaskDetails, with_setup
from ..protocol.provenance import SPOILED, Change, ChangedTasks, ChangeKind, Changes, Manifest
from ..provenance import files
from ..provenance.inputs import InputFiles, LeftOut, MissingInputError, Pattern, left_out_of, tracked_inputs
from ..rundir.folder import RunFolder
from .attempt_files import task_dir
from .upgrade import fingerprints

_PROGRAM_ENDINGS = (".py", ".sh")


class _Task(NamedTuple):
    """What is on record of one task, where the files to look at may be its own."""

    number: int
    values: dict[str, str]  # its parameters and its folder
    script: str
    records: list[Provenance]
    has_succeeded: bool
    is_in_sight: bool  # it ran where our files are
    former_output: str | None  # of a shard that has left the stage


class FileCheck:
    """For one stage. `look` reads users' files and none of the run's state, so it may be called on another thread.

    At the end of a run it `is_final`. Then it looks only for edits, since tasks may have deleted each other's files.
    """

    def __init__(
        self,
        folder: RunFolder,
        state: RunState,
        stage: StageState,
        spec: Stage,
        is_final: bool = False,
        tasks: Sequence[int] | None = None,
    ) -> None:
        self._folder, self._state, self._stage, self._spec = folder, state, stage, spec
        self._is_final, self._chosen = is_final, tasks
        # A program may well write other settings for each command that it adds.
        self._only_programs = is_final and state.plan.held_open
        self._untracked = LeftOut(spec.folder, tuple(spec.untracked or ()))
        self._written, self._first_began = set(state.provenances.written), stage.first_success_began
        self._sees_all = all(agent.hello is None or agent.hello.shared for agent in state.finishers)
        self._manifests = {record: list(state.provenances.manifests_of(record)) for record in self._records()}
        has_own_files = tracked_inputs(spec) or (not is_final and (spec.outputs or spec.shards))
        is_of_format_1 = not is_final and any(record.old_programs for record in self._manifests)
        self._tasks = list(map(self._task, self._with_work())) if has_own_files or is_of_format_1 else []
        self._read = functools.cache(files.read)
        self._inputs = functools.cache(self._read_inputs)
        self._of_inputs = functools.cache(self._changes_in_inputs)
        self._old_programs = functools.cache(fingerprints.changed_programs)
        self._by_record: dict[Provenance, Changes] = {}
        self._by_task: dict[int, Changes] = {}
        self._out_of_sight: set[int] = set()

    @property
    def has_files_to_read(self) -> bool:
        return bool(self._tasks) or any(each.files for own in self._manifests.values() for each in own)

    def look(self, code: Mapping[str, CodeVersion] | None = None) -> None:
        """`code` has the versions that are not in the run folder yet. Raises OSError if the filesystem fails."""
        of_manifest: dict[str, Changes] = {}
        of_code = functools.cache(lambda digest: tuple(self._code_changes(digest, code or {})))
        for record, manifests in self._manifests.items():
            for each in (each for each in manifests if each.id not in of_manifest):
                of_manifest[each.id] = tuple(self._file_changes(each))
            changes = [change for each in manifests for change in of_manifest[each.id]]
            if not self._is_final:
                changes += (
                    *of_code(record.settings.code),
                    *fingerprints.changed_variables(record.settings.old_variables),
                )
            if changes:
                self._by_record[record] = tuple(changes)
        self._by_task = {task.number: own for task in self._tasks if (own := tuple(self._task_changes(task)))}

    def changed(self) -> list[ChangedTasks]:
        """After `look`, and where the state may be read."""
        alike: dict[Changes, list[int]] = {}
        for task in self._with_work() if self._by_record else self._by_task:
            records = (record for record, _ in self._state.records_of(task))
            shared = (change for record in records for change in self._by_record.get(record, ()))
            if changes := tuple(dict.fromkeys([*shared, *self._by_task.get(task, ())])):
                alike.setdefault(changes, []).append(task)
        return [ChangedTasks(to_spans(tasks), list(changes)) for changes, tasks in alike.items()]

    def warnings(self) -> list[str]:
        name, count = self._spec.name, plural(len(self._out_of_sight), "task")
        text = (
            f"{name}: the `inputs` of {count} are only where they ran, so a change in them is not seen. "
            f"Those results are kept; --redo stage={name} runs them again."
        )
        return [text] if self._out_of_sight else []

    # What is on record

    def _with_work(self) -> Iterable[int]:
        return self._state.tasks_with_work(self._stage) if self._chosen is None else self._chosen

    def _records(self) -> set[Provenance]:
        state, numbers = self._state, set[int]()
        for span in ranges_of(self._stage.known) if self._chosen is None else ():
            numbers.update(state.made_from[span.start : span.stop])
        others = (
            [task for task in state.assigned if state.stage_of[task] is self._stage]
            if self._chosen is None
            else self._chosen
        )
        own = {record for task in others for record, _ in state.records_of(task)}
        return own | {state.provenances[number] for number in numbers - {NOTHING}}

    def _task(self, task: int) -> _Task:
        state, spec, details = self._state, self._spec, self._state.details_of(task)
        has_succeeded = state.status[task] == SUCCEEDED
        hello = state.finisher(task).hello if has_succeeded else None
        has_left = has_succeeded and not state.membership[task] and "output" in details and task in state.output_bytes
        return _Task(
            task,
            state.params(task) | {TASK_DIR: task_dir(self._folder, state, task) or ""},
            details.get("run") or with_setup(spec.setup, spec.run),
            [record for record, _ in state.records_of(task)],
            has_succeeded,
            hello.shared if hello else self._sees_all,
            self._folder.output(details["output"]) if has_left else None,
        )

    # What many tasks share

    def _file_changes(self, manifest: Manifest) -> Iterator[Change]:
        for name, digest in manifest.files.items():
            path = os.path.join(self._spec.folder, name)
            if name in self._written or self._untracked.covers(path):
                continue
            if self._only_programs and not name.endswith(_PROGRAM_ENDINGS):
                continue
            if file := self._read(path):
                if not file.agrees_with(digest):
                    yield Change(ChangeKind.REWRITTEN if digest == SPOILED else ChangeKind.CHANGED, name, file.meaning)
            elif self._sees_all and not (self._is_final or os.path.isabs(name)):  # which may be on one node's own disk
                yield Change(ChangeKind.GONE, name)

    def _code_changes(self, old: str, unsaved: Mapping[str, CodeVersion]) -> Iterable[Change]:
        new = self._spec.code or ""
        if old == new:
            return ()
        if not (old and new and exists(self._folder.code(old))):
            return [Change(ChangeKind.CHANGED, "`code`", new)]
        now = unsaved.get(new) or CodeVersion.of_copy(self._folder.code(new))
        found = differences(CodeVersion.of_copy(self._folder.code(old)), now)
        return (each for each in found if not self._untracked.covers(os.path.join(self._spec.folder, each.subject)))

    # What each task has of its own

    def _task_changes(self, task: _Task) -> Iterator[Change]:
        spec = self._spec
        workdir = workdir_of(spec.folder, spec.workdir, task.values)
        patterns = tuple(Pattern.of(text, task.values) for text in spec.inputs or ())
        for record in task.records if patterns and (task.is_in_sight or not self._is_final) else ():
            try:
                yield from self._of_inputs(patterns, workdir, record, task.has_succeeded)
            except (MissingInputError, OSError) as error:
                if may_pass(error):
                    raise
                if not task.is_in_sight:
                    self._out_of_sight.add(task.number)
                elif not self._is_final:
                    yield Change(ChangeKind.GONE, f"the input {getattr(error, 'filename', None) or error}")
        if not self._is_final:
            yield from self._other_changes(task, workdir)

    def _other_changes(self, task: _Task, workdir: str) -> Iterator[Change]:
        """In its outputs, and in what format 1 recorded."""
        spec = self._spec
        outputs = declared_outputs(spec.outputs, task.values)
        for record in (each for each in task.records if each.old_programs and task.is_in_sight):
            names = tuple(name for name in fingerprints.programs_of(spec, task.script) if name not in outputs)
            yield from filter(
                None,
                [
                    self._old_programs(
                        record.old_programs, names, spec.folder if isinstance(spec.body, Map) else workdir
                    )
                ],
            )
        for path in outputs if task.has_succeeded and task.is_in_sight else ():
            if not exists(os.path.join(workdir, path)):
                yield Change(ChangeKind.GONE, f"the output {path}")
        if task.former_output and not exists(task.former_output):
            yield OUTPUT_GONE

    def _changes_in_inputs(
        self, patterns: tuple[Pattern, ...], workdir: str, record: Provenance, has_succeeded: bool
    ) -> Changes:
        """`patterns` are the stage's `inputs`, with one task's values. Many tasks may have the same."""
        spec, texts, changes = self._spec, tracked_inputs(self._spec), []
        recorded = [entry for each in self._manifests[record] for entry in each.inputs.items()]
        if record.old_inputs and not self._is_final:
            found = self._inputs(patterns, workdir, LeftOut())
            if not found.agree_with(record.old_inputs):
                changes.append(Change(ChangeKind.CHANGED, "one of the `inputs`", found.meaning))
        elif recorded and texts and not self._is_final and {text for text, _ in recorded} != set(texts):
            changes.append(Change(ChangeKind.CHANGED, "the list of `inputs`", json.dumps(texts)))
        is_new = not (recorded or record.old_inputs or self._is_final) and has_succeeded
        pattern_of = dict(zip(spec.inputs or (), patterns, strict=True))
        for text in texts:
            pattern, digests = pattern_of[text], [digest for each, digest in recorded if each == text]
            if not (digests or is_new) or self._untracked.covers(os.path.normpath(os.path.join(workdir, pattern.path))):
                continue
            found = self._inputs((pattern,), workdir, left_out_of(spec, self._folder.path))
            # A success from before its stage had `inputs` has no digest, and holds if it is newer than they are.
            if found.changed_at >= self._first_began if is_new else not all(map(found.agree_with, digests)):
                kind = ChangeKind.REWRITTEN if SPOILED in digests else ChangeKind.CHANGED
                changes.append(Change(kind, f"the input {pattern.path}", found.meaning))
        return tuple(changes)

    @staticmethod
    def _read_inputs(patterns: tuple[Pattern, ...], workdir: str, left_out: LeftOut) -> InputFiles:
        return InputFiles(patterns, workdir, left_out)


def checks_for(folder: RunFolder, state: RunState, specs: list[Stage], is_final: bool = False) -> list[FileCheck]:
    """Of the stages that the run knows."""
    stages = state.retired_stages | state.stages
    return [FileCheck(folder, state, stages[spec.name], spec, is_final) for spec in specs if spec.name in stages]


def check_added(
    folder: RunFolder, state: RunState, like: Stage, tasks: Mapping[int, TaskDetails]
) -> list[ChangedTasks]:
    """For the tasks that a program adds, as far as the run knows them."""
    groups: dict[tuple[StageState, str], list[int]] = {}
    for task, details in tasks.items():
        if state.has_work(task):
            groups.setdefault((state.stage_of[task], details.get("spec", "{}")), []).append(task)
    changed = []
    for (stage, keys), own in groups.items():
        check = FileCheck(folder, state, stage, replace(like, **json.loads(keys)), tasks=own)
        check.look()
        changed += check.changed()
    return changed


class CodeVersion(NamedTuple):
    """One version: a copy in the run folder, or the files in the project that are about to be copied."""

    folder: str
    names: list[str]

    @classmethod
    def of_copy(cls, folder: str) -> CodeVersion:
        names: list[str] = []
        for top, folders, own in os.walk(folder):
            folders[:] = (name for name in folders if name != "__pycache__")
            links = (name for name in folders if os.path.islink(os.path.join(top, name)))
            names += (os.path.relpath(os.path.join(top, name), folder) for name in (*own, *links))
        return cls(folder, names)


def differences(old: CodeVersion, new: CodeVersion) -> Iterator[Change]:
    """Between two versions of a recipe's frozen `code`. Each names a file."""
    for name in sorted(set(old.names).difference(new.names)):
        yield Change(ChangeKind.GONE, name)
    for name in new.names:
        before, now = (os.path.join(each.folder, name) for each in (old, new))
        if file := files.read(now):
            earlier = files.read(before)
            if not (earlier and (earlier.checksum == file.checksum or earlier.meaning == file.meaning)):
                yield Change(ChangeKind.CHANGED, name, file.meaning)
        elif os.path.realpath(before) != os.path.realpath(now):  # a link to a folder
            yield Change(ChangeKind.CHANGED, name, os.path.realpath(now))
