"""Which of a project's files a command needs on the login node."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ...agent.launch.places import workdir_of
from ...agent.staging.file_server import kind_of, stamp_of
from ...base.errors import OutlastError
from ...base.taskid import substitute, variables_in
from ...formats.urls import is_url
from ...protocol.body import BatchScript
from ...protocol.plan import FILE_AXES, Expansion, Stage, full_params
from ...protocol.remote import FileKind, LocalFile
from ...provenance.files import is_within
from ...provenance.inputs import Pattern
from ...recipe import code
from ...recipe.expand.tasks import Lister
from ...recipe.load import Recipes
from ..ledger import Ledger
from ..links import holds_the_home_folder
from . import listing


@dataclass
class Selection:
    """Paths are from the project's root."""

    files: dict[str, LocalFile] = field(default_factory=dict)
    named: set[str] = field(default_factory=set)  # by the command or the recipe, so a result depends on them
    folders: set[str] = field(default_factory=set)  # that tasks may expect, though nothing is sent into them
    tracked: list[str] = field(default_factory=list)
    commit: str | None = None
    is_whole: bool = False  # it has the whole project, and not only the recipe's `code`


def select(root: str, given: list[str], recipes: Recipes, stages: list[Stage]) -> Selection:
    """`given` are the files that the command names."""
    expansions = _expansions(stages)
    # Where a stage's parameters are not known, a wildcard for its outputs could take in the project's own files.
    known = [each for each in stages if each.name in expansions or not any("$" in text for text in _path_texts(each))]
    selector = _Selector(root, code.products_of(known, expansions, []))
    for path in given:
        selector.add_named(os.path.abspath(path), "This command", is_a_must=True)
    for stage in stages:
        for pattern in dict.fromkeys(_patterns(stage, expansions.get(stage.name))):
            for path in [pattern.path] if os.path.lexists(pattern.path) else glob.iglob(pattern.glob, recursive=True):
                selector.add_named(os.path.normpath(path), stage.at())
    for key in recipes.code:
        for name in code.files_of(key, selector.is_product):
            selector.add_code(os.path.join(key.folder, name))
        if key.patterns == [code.GIT]:
            selector.found.tracked += (
                os.path.relpath(f"{key.folder}/{name}", root) for name in code.tracked_names(key)
            )
    with_code = {name for key in recipes.code for name in key.stages}
    if not stages or any(stage.name not in with_code for stage in stages):
        selector.add_the_project()
    selector.found.commit = code.commit_of(root)
    return selector.finish()


def look_at(root: str, name: str, follows_links: bool) -> LocalFile | None:
    """None if there is no file or link."""
    path = os.path.join(root, name)
    try:
        status = os.stat(path) if follows_links and os.path.isfile(path) else os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    is_a_file = stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)
    return LocalFile(name, kind_of(status), stamp_of(status)) if is_a_file else None


class _Selector:
    """Takes whole paths."""

    def __init__(self, root: str, is_product: Callable[[str], bool]) -> None:
        self._root, self.is_product, self.found = root, is_product, Selection()
        self._is_left_out = functools.cache(self._is_in_a_folder_left_out)

    def add_named(self, path: str, where: str, is_a_must: bool = False) -> None:
        if not is_within(path, self._root) and path != self._root:
            raise OutlastError(
                f"{where} names {path}, which is outside the project's folder and so cannot be sent. Put a link to it "
                "in the project and name that, or give its whole path on the cluster."
            )
        if not is_a_must and (self.is_product(path) or self._is_in_a_product(path)):
            return
        for each in listing.walk(path, follows_links=True) if os.path.isdir(path) else [path]:
            if each == path or not (self.is_product(each) or self._is_left_out(os.path.dirname(each))):
                self._add(each, is_named=True)

    def add_code(self, path: str) -> None:
        self._add(path, is_named=True)

    def add_the_project(self) -> None:
        self._refuse_a_home_folder()
        self.found.is_whole = True
        ledger, logs = Ledger(self._root), _own_logs()
        for path in listing.project_paths(self._root):
            name = path.removeprefix(os.path.join(self._root, ""))
            if name in self.found.files or self._is_left_out(os.path.dirname(path)):
                continue
            if ledger.is_untouched(name) or self.is_product(path):
                self.found.folders.add(os.path.dirname(name))
            else:
                self._add(path, is_named=False)
                if logs and name in self.found.files and os.lstat(path)[1:3] in logs:
                    del self.found.files[name]

    def finish(self) -> Selection:
        """A link to a folder gives way to the files that are named through it."""
        files = self.found.files
        if any(part.startswith(".") for name in self.found.named for part in name.split("/")):
            self._refuse_a_home_folder()
        for name in [name for name, file in files.items() if file.kind is FileKind.LINK]:
            if any(is_within(other, name) for other in self.found.named):
                del files[name]
        return self.found

    def _refuse_a_home_folder(self) -> None:
        if holds_the_home_folder(self._root):
            raise OutlastError(
                f"This would send {self._root}, with your keys and settings. Work in the project's own folder, or "
                "name just the files to send in the recipe's `code`."
            )

    def _add(self, path: str, is_named: bool) -> None:
        name = path.removeprefix(os.path.join(self._root, ""))
        if file := look_at(self._root, name, follows_links=is_named):
            self.found.files[name], file.is_named = file, is_named
            self.found.named.update([name] if is_named else ())
        elif os.path.isdir(path) and not self._is_left_out(path):
            self.found.folders.add(os.path.relpath(path, self._root))

    def _is_in_a_product(self, path: str) -> bool:
        folder = os.path.dirname(path)
        return is_within(folder, self._root) and (self.is_product(folder) or self._is_in_a_product(folder))

    def _is_in_a_folder_left_out(self, folder: str) -> bool:
        if not is_within(folder, self._root):
            return False
        return self.is_product(folder) or listing.is_never_sent(folder) or self._is_left_out(os.path.dirname(folder))


def _own_logs() -> set[tuple[int, ...]]:
    """The files that this command's output goes to, as after `> run.log`: each by its inode and its device."""
    return {status[1:3] for status in map(os.fstat, (1, 2)) if stat.S_ISREG(status.st_mode)}


def _expansions(stages: list[Stage]) -> dict[str, Expansion]:
    """Of the stages whose paths name parameters, as far as their tasks can be listed without the cluster's files."""
    found = {}
    for stage in stages:
        if any("$" in text for text in _path_texts(stage)) and not stage.shards_from:
            unsharded = Stage.from_json({**stage.to_json(), "shards": None})
            with contextlib.suppress(OutlastError):
                found[stage.name] = Lister([unsharded], {}, split_inputs=False).expand(unsharded)
    return found


def _path_texts(stage: Stage) -> list[str]:
    return [*_input_texts(stage), *stage.outputs, *stage.shard_targets.values(), stage.workdir or ""]


def _input_texts(stage: Stage) -> list[str]:
    return [*(stage.inputs or ()), *filter(None, [(stage.shards or {}).get("input")])]


def _patterns(stage: Stage, found: Expansion | None) -> Iterator[Pattern]:
    """Of the relative paths that a stage reads, as whole paths."""
    axes = [axis for product in stage.matrix for axis in product.values() if isinstance(axis, dict)]
    script = os.path.relpath(stage.body.path, stage.folder) if isinstance(stage.body, BatchScript) else None
    fixed = [stage.table, script, *(axis.get(kind) for axis in axes for kind in FILE_AXES)]
    yield from (_from(stage.folder, Pattern(text, text)) for text in fixed if text and _is_relative(text))
    for text in _input_texts(stage):
        workdir = stage.workdir if text in (stage.inputs or ()) else None
        names = {*variables_in(text), *variables_in(workdir or "")}
        if found and names:
            every = (full_params(*task) for task in found.tasks())
            choices = {tuple((name, own[name]) for name in sorted(names & own.keys())) for own in every}
        else:
            choices = {()}
        for values in map(dict, choices):
            pattern = _with_wildcards(Pattern.of(text, values), names - values.keys())
            if pattern and _is_relative(pattern.path) and _is_relative(substitute(workdir or ".", values)):
                yield _from(workdir_of(stage.folder, workdir, values), pattern)


def _with_wildcards(pattern: Pattern, unknown: set[str]) -> Pattern | None:
    """None if it would then match whatever the project holds."""
    wild = substitute(pattern.glob, dict.fromkeys(unknown, "*")) if unknown else pattern.glob
    return None if unknown and not wild.partition("/")[0].strip("*") else Pattern(pattern.path, wild)


def _from(folder: str, pattern: Pattern) -> Pattern:
    return Pattern(os.path.join(folder, pattern.path), os.path.join(glob.escape(folder), pattern.glob))


def _is_relative(text: str) -> bool:
    return not (text.startswith(("/", "~")) or is_url(text))
