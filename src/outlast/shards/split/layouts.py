"""Folders whose files, read one after another, are not the rows that the user means."""

from __future__ import annotations

import glob
import os
import re

from ...base.errors import OutlastError
from ...base.text import some_of
from ...formats.text.textfile import shown

# What marks the top of a table that keeps files of old versions beside its current ones.
_TABLE_FORMATS = {
    "_delta_log": "a Delta",
    ".hoodie": "a Hudi",
    "metadata/*.metadata.json": "an Iceberg",
    "snapshot/LATEST": "a Paimon",
}
_NUMBERED_PART = re.compile(r"(.+)-\d{5}-of-\d{5}\b")  # as the Hugging Face Hub names a split's files
_SPLIT = re.compile(r"(?<![a-z=])(train(?:ing)?|test(?:ing)?|val(?:id(?:ation)?)?|dev|eval)(?![a-z=])")


def refuse_table_formats(folders: set[str], where: str) -> None:
    """Raises OutlastError if one of these folders is such a table, or lies within one."""
    seen: set[str] = set()
    for folder in sorted(folders):
        while folder not in seen:
            seen.add(folder)
            for marker, name in _TABLE_FORMATS.items():
                if glob.glob(os.path.join(glob.escape(folder), marker)):
                    raise OutlastError(
                        f"{where}{shown(folder)} is {name} table, whose files include deleted rows and old "
                        "versions. Export it as Parquet."
                    )
            folder = os.path.dirname(folder)


def refuse_several_splits(folder: str, paths: list[str], where: str, relative: str) -> None:
    by_name = {name: _split_of(name) for name in (os.path.relpath(path, folder) for path in paths)}
    splits = sorted(set(filter(None, by_name.values())))
    if len(splits) > 1:
        name = next(name for name, split in by_name.items() if split == splits[0])
        one = re.sub(rf"(?i)({re.escape(splits[0])})([^/]*/)?.*", r"\1\2*", name, count=1)
        raise OutlastError(
            f"{where}{shown(folder)} holds the splits {some_of(splits)}. Name the files of one, as in "
            f"{relative}/{one}; or write {relative}/**/*{os.path.splitext(name)[1]} to take them all."
        )


def _split_of(name: str) -> str | None:
    """A partition, such as split=train/, is none: it becomes a column."""
    parts = [part for part in name.lower().split(os.sep) if "=" not in part]
    if found := next(filter(None, map(_SPLIT.search, parts)), None):
        return found[1]
    numbered = _NUMBERED_PART.match(parts[-1]) if parts else None
    return numbered[1] if numbered else None
