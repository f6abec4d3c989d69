"""A recipe's `code`: which files it means, and their digest."""

from __future__ import annotations

import glob
import hashlib
import os
import re
import subprocess
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..agent.launch.places import declared_outputs, workdir_of
from ..base.errors import OutlastError
from ..base.taskid import substitute, variables_in
from ..base.text import last_lines
from ..formats.text.textfile import missing
from ..protocol.plan import Expansion, Stage, full_params
from ..provenance import shell, variables
from ..rundir.folder import DEFAULT_PARENT
from ..rundir.project_copy import ProjectCopy

GIT = "git"
MOST_BYTES, MOST_FILES = 200 << 20, 20_000
DIGEST_DIGITS, COMMIT_DIGITS = 12, 7
_NEVER_CODE = (DEFAULT_PARENT, ".git", "__pycache__")
_PROGRAM_ENDINGS = (".py", ".sh")
_GIT_SECONDS = 60
_FROM_THE_COPY = r"""\$\{?OUTLAST_CODE\}?["']?\S*|-P\s+-m\s+\S+|(?m:^\s*#.*)"""


class CodeKey(NamedTuple):
    """`code`, as one recipe gives it."""

    patterns: list[str]
    folder: str
    where: str
    stages: list[str]


def files_of(key: CodeKey, is_product: Callable[[str], bool]) -> list[str]:
    """The files to freeze, relative to the recipe's folder. A link to a folder is one file, unless it is named."""
    files: dict[str, int] = {}
    size = 0
    for name in _tracked(key, is_product) if key.patterns == [GIT] else _named(key, is_product):
        path = os.path.join(key.folder, name)
        if name not in files and (os.path.isfile(path) or os.path.isdir(path)):
            files[name] = os.path.getsize(path)
            size += files[name]
        if size > MOST_BYTES or len(files) > MOST_FILES:
            raise OutlastError(
                f"{key.where}: code: this passes the limit of {MOST_BYTES >> 20} MB or {MOST_FILES:,} files; the "
                f"largest so far is {max(files, key=files.__getitem__)}. List only the programs, and leave data out."
            )
    if not files:
        raise OutlastError(f"{key.where}: code: this names no file, other than outputs and runs. Name the programs.")
    parents = {name[: found.start()] for name in files for found in re.finditer("/", name)}
    return sorted(files.keys() - parents)


def digest_of(folder: str, files: list[str]) -> str:
    digest = hashlib.sha256()
    for name in files:
        path = os.path.join(folder, name)
        if os.path.isdir(path):
            content = os.fsencode(os.path.realpath(path))
        else:
            with open(path, "rb") as file:
                content = b"%d %b" % (os.fstat(file.fileno()).st_mode & 0o100, file.read())
        digest.update(b"%b\0%d\0%b" % (os.fsencode(name), len(content), content))
    return digest.hexdigest()[:DIGEST_DIGITS]


def variables_read_by(folder: str, files: list[str]) -> set[str]:
    """Those that its Python files and shell scripts take from the environment."""
    names = set()
    for name in (
        each for each in files if each.endswith(_PROGRAM_ENDINGS) and os.path.isfile(os.path.join(folder, each))
    ):
        with open(os.path.join(folder, name), errors="replace") as file:
            text = file.read()
        names.update(variables.read_by_python(text) if name.endswith(".py") else shell.parse(text).variables)
    return {name for name in names if not variables.is_incidental(name)}


def frozen_inputs(stage: Stage, files: list[str]) -> list[str]:
    """Those of its `inputs` that name nothing but frozen programs. Data is more likely read where it lies."""
    programs, found = {os.path.join(stage.folder, name) for name in files if name.endswith(_PROGRAM_ENDINGS)}, []
    for text in stage.inputs or () if not stage.workdir else ():
        path = os.path.normpath(os.path.join(stage.folder, text))
        if "$" not in text and any(each.startswith(re.split(r"[*?[]", path)[0]) for each in programs):
            matches = glob.glob(os.path.join(glob.escape(path), "**") if os.path.isdir(path) else path, recursive=True)
            named = [each for each in matches if os.path.isfile(each) and "/__pycache__/" not in each]
            found += [text] if named and programs.issuperset(named) else []
    return found


def commit_of(folder: str) -> str | None:
    """None outside a git repository, and before its first commit."""
    if (copy := ProjectCopy.around(folder)) and (source := copy.source()):
        return source.commit
    parents = (folder[: found.start()] for found in re.finditer("/|$", folder))
    if not any(os.path.exists(f"{parent}/.git") for parent in parents):
        return None
    answer = ask_git(folder, "rev-parse", "--verify", "HEAD")
    return answer.stdout.decode()[:COMMIT_DIGITS] if answer.returncode == 0 else None


def products_of(stages: list[Stage], expansions: dict[str, Expansion], others: list[str]) -> Callable[[str], bool]:
    """Whether a whole path is one of the run's `outputs` or merge targets, or of those `others`."""
    paths, patterns = {os.path.abspath(path) for path in others}, list[str]()
    for stage in stages:
        merge = list(stage.shard_targets.values())
        found = expansions.get(stage.name)
        if not (stage.outputs or merge):
            continue
        if found is None:  # so its parameters may be anything
            wild = {name: "\0" for text in (*stage.outputs, *merge, stage.workdir or "") for name in variables_in(text)}
            own = [path for path in _products(stage, merge, wild) if os.path.basename(path).strip("\0")]
            patterns += ("[^/]*".join(map(re.escape, path.split("\0"))) for path in own)
        else:
            for task_id, details in found.tasks():
                paths.update(_products(stage, merge, full_params(task_id, details)))
    return lambda path: path in paths or any(re.fullmatch(pattern, path) for pattern in patterns)


def unfrozen_uses(stage: Stage, files: list[str]) -> Iterator[str]:
    """Warnings of a script that would run a file where it lies, and not its copy."""
    script = f"{stage.setup}\n{stage.run}"
    if stage.workdir or re.search(r"""\bcd\s+["']?\$\{?OUTLAST_CODE""", script):
        return
    frozen, tops = set(files), {name.partition("/")[0].removesuffix(".py") for name in files if name.endswith(".py")}
    for before, word in re.findall(r"(-m\s+|(?<![\w./~+$}-]))([\w.+-][\w./+-]*)", re.sub(_FROM_THE_COPY, "", script)):
        if before and word.partition(".")[0] in tops:
            yield (
                f"{stage.at('run')}: `-m {word}` looks in the recipe's folder before the frozen code, so an edit "
                "would reach tasks. Give Python -P (3.11 and later), or name the file under $OUTLAST_CODE."
            )
        elif not before and os.path.normpath(word) in frozen and ("." in word or "/" in word):
            yield (
                f"{stage.at('run')}: {word} is frozen, but the script names the original, so an edit would reach "
                f'tasks. Write "$OUTLAST_CODE/{os.path.normpath(word)}".'
            )


def _products(stage: Stage, merge: list[str], values: dict[str, str]) -> Iterator[str]:
    folder = workdir_of(stage.folder, stage.workdir, values)
    yield from (os.path.normpath(os.path.join(folder, path)) for path in declared_outputs(stage.outputs, values))
    yield from (os.path.normpath(os.path.join(stage.folder, substitute(path, values))) for path in merge)


def _is_left_out(path: str, is_product: Callable[[str], bool]) -> bool:
    is_a_run = os.path.exists(os.path.join(path, "run.json")) and os.path.isdir(os.path.join(path, "journal"))
    return os.path.basename(path) in _NEVER_CODE or is_product(path) or is_a_run


def _is_within_one_left_out(folder: str, name: str, is_product: Callable[[str], bool]) -> bool:
    parts = (name[: found.start()] for found in re.finditer("/|$", name))
    return any(_is_left_out(os.path.normpath(os.path.join(folder, part)), is_product) for part in parts if part != ".")


def _tracked(key: CodeKey, is_product: Callable[[str], bool]) -> Iterator[str]:
    return (name for name in tracked_names(key) if not _is_within_one_left_out(key.folder, name, is_product))


def tracked_names(key: CodeKey) -> list[str]:
    """All that git tracks in the recipe's folder."""
    if (copy := ProjectCopy.around(key.folder)) and (source := copy.source()):
        prefix, paths = os.path.join(key.folder, ""), (os.path.join(copy.root, name) for name in source.tracked)
        return [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]
    answer = ask_git(key.folder, "ls-files", "-z", "--recurse-submodules")
    if answer.returncode:
        said = " ".join(last_lines(answer.stderr, 1))
        raise OutlastError(f"{key.where}: code: git cannot list its files here ({said}). List the files instead.")
    return [os.fsdecode(name) for name in answer.stdout.split(b"\0") if name]


def _named(key: CodeKey, is_product: Callable[[str], bool]) -> Iterator[str]:
    for pattern in key.patterns:
        name = os.path.relpath(os.path.join(key.folder, os.path.expanduser(pattern)), key.folder)
        if name.partition("/")[0] == "..":
            raise OutlastError(
                f"{key.where}: code: {pattern} is outside the recipe's folder. Put a link to it there, and name that."
            )
        is_there = os.path.exists(os.path.join(key.folder, name))
        if not (matches := [name] if is_there else glob.glob(name, root_dir=key.folder, recursive=True)):
            raise missing(os.path.join(key.folder, name), f"{key.where}: code: ")
        for match in (each for each in matches if not _is_within_one_left_out(key.folder, each, is_product)):
            path = os.path.normpath(os.path.join(key.folder, match))
            paths = _walk(path, is_product) if os.path.isdir(path) else [path]
            yield from (os.path.relpath(each, key.folder) for each in paths)


def _walk(folder: str, is_product: Callable[[str], bool]) -> Iterator[str]:
    for entry in (entry for entry in list(os.scandir(folder)) if not _is_left_out(entry.path, is_product)):
        yield from _walk(entry.path, is_product) if entry.is_dir(follow_symlinks=False) else [entry.path]


def ask_git(folder: str, *words: str) -> subprocess.CompletedProcess[bytes]:
    argv = [GIT, "-C", folder, *words]
    try:
        return subprocess.run(argv, capture_output=True, stdin=subprocess.DEVNULL, timeout=_GIT_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(argv, 1, b"", str(error).encode())
