"""Writes one set's outputs as one file or folder."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from typing import NamedTuple

from ...base.errors import OutlastError
from ...formats import kinds
from ...formats.text.textfile import shown
from ...protocol.body import Map
from ...protocol.plan import InputSplit, Stage
from .headers import have_headers
from .join_columns import join_columns
from .join_text import TextJoin


class Output(NamedTuple):
    """A shard's published output, and what it was made from."""

    path: str
    split: InputSplit | None


class Join:
    """Chooses the way to join, by the target's name and by what the outputs are."""

    def __init__(
        self, spec: Stage, outputs: dict[int, Output], target: str, into_folder: bool, check_wanted: Callable[[], None]
    ) -> None:
        self._spec, self._outputs, self._target = spec, outputs, target
        self._into_folder, self._check_wanted = into_folder, check_wanted
        self._paths = [each.path for each in outputs.values()]

    def write(self, draft: str) -> None:
        paths, target, is_of_a_map = self._paths, self._target, isinstance(self._spec.body, Map)
        kind = "" if self._into_folder else kinds.kind_named(target)
        found = [kinds.columnar_kind_in(path) for path in paths]
        folders = [path for path in paths if os.path.isdir(path)]
        if kind in kinds.COLUMNAR and (all(found) or not folders):
            join_columns(paths, draft, kind, self._check_wanted, is_of_a_map)
        elif all(found) and (folders or not kinds.suffix_of(target)):
            join_columns(paths, draft, kinds.DATASET, self._check_wanted, is_of_a_map)
        elif folders or self._into_folder:
            self._copy_each(draft, folders)
        elif any(found) and (len(paths) > 1 or kinds.holds_text(target)):
            raise OutlastError(
                f"{shown(target)}: its shards are {next(filter(None, found)).title()}, which cannot be joined end to "
                "end. End `merge` in .parquet or .arrow, or give it no ending for a Hugging Face dataset."
            )
        else:
            self._join_text(draft, kind)

    def _join_text(self, draft: str, kind: str) -> None:
        with open(draft, "w+b", buffering=0) as out:
            join = TextJoin(out, self._target, len(self._paths) == 1, kind in kinds.SHEETS and self._has_headers())
            for path in self._paths:
                self._check_wanted()
                join.add(path)

    def _has_headers(self) -> bool:
        if isinstance(self._spec.body, Map):
            return True
        stated = (self._spec.shards or {}).get("header")
        return have_headers(dict(self._outputs.values())) if stated is None else stated

    def _copy_each(self, draft: str, folders: list[str]) -> None:
        if 0 < len(folders) < len(self._paths):
            raise OutlastError(
                f"Some shards of {shown(self._target)} wrote a folder and some a file. Make them agree, and use --redo."
            )
        if len(set(map(kinds.is_dataset, folders))) > 1:
            odd = next(path for path in folders if not kinds.is_dataset(path))
            raise OutlastError(
                f"{shown(odd)} is not a dataset, as the other outputs are. Fix the script, and use --redo."
            )
        os.mkdir(draft)
        for place, (path, _) in self._outputs.items():
            self._check_wanted()
            name = os.path.join(draft, f"shard-{place:05}")
            if folders:
                shutil.copytree(path, name, symlinks=True)
            else:
                shutil.copyfile(path, name + os.path.splitext(path)[1])
