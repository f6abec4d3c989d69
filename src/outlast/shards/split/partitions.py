"""Hive partitions: columns whose values are in the names of folders, as in lang=en/part-0.parquet."""

from __future__ import annotations

import os
import re
from urllib.parse import unquote

from ...base.errors import OutlastError
from ...base.io.records import Json
from ...formats import extras
from ...formats.arrow.columnar import Schema
from ...formats.text.textfile import shown

_NULL = "__HIVE_DEFAULT_PARTITION__"
_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")  # not 007, which would lose its zeros
_INT32 = range(-(2**31), 2**31)


def add_partitions(schema: Schema, paths: list[str], root: str) -> tuple[Schema, dict[str, Json]]:
    """The schema with those columns, and each file's values. A column that the files hold themselves is left alone."""
    values = {
        path: {key: value for key, value in _named_by(path, root).items() if key not in schema.names} for path in paths
    }
    keys, arrow = list(values[paths[0]]), extras.pyarrow()
    for path, own in values.items():
        if list(own) != keys:
            raise OutlastError(
                f"{shown(path)} is not under the same partitions as {shown(paths[0])}. Narrow the input."
            )
    for key in keys:
        known = [own for own in values.values() if own[key] is not None]
        kind = arrow.string()
        if known and all(_NUMBER.fullmatch(own[key]) for own in known):
            for own in known:
                own[key] = int(own[key])
            kind = arrow.int32() if all(own[key] in _INT32 for own in known) else arrow.int64()
        schema = schema.append(arrow.field(key, kind))
    return schema, values if keys else {}


def _named_by(path: str, root: str) -> Json:
    folders = os.path.relpath(path, root).split(os.sep)[:-1] if root else []
    pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
    return {unquote(key): None if value == _NULL else unquote(value) for key, value in pairs}
