"""Copying a recipe's `code` into the run folder. Each version gets a folder of its own, which never changes."""

from __future__ import annotations

import filecmp
import os
import shutil
import stat
from pathlib import Path
from typing import NamedTuple

from ..base.errors import OutlastError
from ..base.io.records import make_folders, replace_file
from ..protocol.plan import Expansion, Stage
from ..recipe import code
from ..recipe.load import Recipes
from ..rundir.folder import RunFolder


class Snapshot(NamedTuple):
    """One recipe's code, as it is now."""

    folder: str
    files: list[str]
    digest: str


def take_snapshots(
    recipes: Recipes, stages: list[Stage], expansions: dict[str, Expansion], run_path: str
) -> list[Snapshot]:
    """Gives the stages their `code`. A recipe is never code, or each added value would make another version."""
    snapshots = []
    for key in recipes.code:
        is_product = code.products_of(stages, expansions, [run_path, *(path for path, _, _ in recipes.own)])
        files = code.files_of(key, is_product)
        snapshots.append(Snapshot(key.folder, files, code.digest_of(key.folder, files)))
        names = code.variables_read_by(key.folder, files)
        for stage in (stage for stage in stages if stage.name in key.stages):
            stage.code, stage.code_inputs = snapshots[-1].digest, code.frozen_inputs(stage, files) or None
            own = {name for product in stage.matrix for name in product}.union(stage.env)
            stage.code_variables = sorted(names - own) or None
            recipes.problems.warnings += dict.fromkeys(code.unfrozen_uses(stage, files))
    return snapshots


def freeze(snapshot: Snapshot, run: RunFolder) -> None:
    target = run.code(snapshot.digest)
    if os.path.isdir(target):
        _repair(snapshot, target)
        return
    draft = os.path.join(os.path.dirname(target), f".{os.urandom(6).hex()}")
    try:
        for name in snapshot.files:
            _copy(os.path.join(snapshot.folder, name), os.path.join(draft, name))
        if code.digest_of(draft, snapshot.files) != snapshot.digest:
            raise OutlastError("code: a file changed while it was being copied. Run again.")
        try:
            os.rename(draft, target)
        except OSError:
            if not os.path.isdir(target):  # else another command was first
                raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _repair(snapshot: Snapshot, copy: str) -> None:
    """A task may have changed the copy, though its files are read-only."""
    for name in snapshot.files:
        source, target = os.path.join(snapshot.folder, name), os.path.join(copy, name)
        if os.path.isfile(source) and not (os.path.isfile(target) and filecmp.cmp(source, target, shallow=False)):
            _copy(source, target)


def _copy(source: str, target: str) -> None:
    make_folders(os.path.dirname(target))
    if not os.path.isdir(source):
        mode = stat.S_IMODE(os.stat(source).st_mode) & 0o555 | stat.S_IRUSR
        replace_file(target, Path(source).read_bytes(), mode)
    else:
        os.symlink(os.path.realpath(source), target)
