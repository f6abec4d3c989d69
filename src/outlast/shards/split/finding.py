"""The files that `shards.input` names, and the Hive partitions in their paths, as in lang=en/part-0.parquet."""

from __future__ import annotations

import contextlib
import glob
import os
import re
from typing import NamedTuple
from urllib.parse import unquote

from ...base.errors import OutlastError
from ...base.io.records import Json
from ...base.text import some_of
from ...formats import extras, kinds
from ...formats.arrow import datasets
from ...formats.arrow.columnar import Schema
from ...formats.compression import DamagedError
from ...formats.text.textfile import MissingFileError, missing, shown
from ...formats.urls import is_url
from ...protocol.plan import Stage

# What marks the top of a table that keeps files of old versions beside its current ones.
_TABLE_FORMATS = {
    "_delta_log": "a Delta",
    ".hoodie": "a Hudi",
    "metadata/*.metadata.json": "an Iceberg",
    "snapshot/LATEST": "a Paimon",
}
_NUMBERED_PART = re.compile(r"(.+)-\d{5}-of-\d{5}\b")  # as the Hugging Face Hub names a split's files
_SPLIT = re.compile(r"(?<![a-z=])(train(?:ing)?|test(?:ing)?|val(?:id(?:ation)?)?|dev|eval)(?![a-z=])")


class Input(NamedTuple):
    """Files in their order."""

    paths: list[str]
    root: str = ""  # the folders below it may be Hive partitions
    is_dataset: bool = False


def find_input(stage: Stage, pattern: str) -> Input:
    where, relative = stage.at("shards") + ": ", os.path.relpath(pattern, stage.folder)
    takes_any = "files" in (stage.shards or {})
    if is_url(pattern):
        return _in_a_store(pattern, where, takes_any)
    if os.path.isdir(pattern):
        found = Input(_files_below(pattern, ".")) if takes_any else _in_folder(pattern, where, relative)
    elif os.path.isfile(pattern):
        found = Input([pattern])
    elif not glob.has_magic(relative):
        raise missing(pattern, where)
    else:
        matches = glob.iglob(relative, root_dir=stage.folder, recursive=True)
        paths = {os.path.normpath(os.path.join(stage.folder, path)) for path in matches}
        root = os.path.normpath(os.path.join(stage.folder, os.path.dirname(re.split(r"[*?[]", relative)[0])))
        folders = sorted((path for path in paths if kinds.is_dataset(path)), key=natural_order)
        if folders and len(folders) == len(paths) and not takes_any:
            found = Input([path for folder in folders for path in _of_dataset(folder, where)], is_dataset=True)
        else:
            found = Input(sorted(filter(os.path.isfile, paths), key=natural_order), root)
            parquet = (path for path in found.paths if kinds.kind_named(path) == kinds.PARQUET and not takes_any)
            refuse_table_formats(set(map(os.path.dirname, parquet)), where)
    if not found.paths:
        raise MissingFileError(f'{where}"{relative}" matches no file in {stage.folder}. Check the pattern.')
    if locked := [path for path in found.paths if not os.access(path, os.R_OK)]:
        raise OutlastError(f"{where}{shown(locked[0])} cannot be read. Check its permissions.")
    return found


def _in_a_store(pattern: str, where: str, takes_any: bool) -> Input:
    from ...formats import object_store

    try:
        urls = sorted(object_store.list_objects(pattern), key=natural_order)
        if not urls:
            object_store.check_access(re.split(r"[*?[]", pattern)[0])
        is_folder = not glob.has_magic(pattern) and urls != [pattern]
        root = pattern.rstrip("/") if is_folder else re.split(r"[*?[]", pattern)[0].rpartition("/")[0]
        hidden = "." if takes_any or not is_folder else "._"
        urls = [url for url in urls if url == pattern or not _is_hidden(url.removeprefix(root), hidden)]
        if not takes_any and (parquet := next((url for url in urls if kinds.kind_named(url) == kinds.PARQUET), None)):
            _refuse_stored_tables(parquet, where)
    except OSError as error:
        raise OutlastError(f"{where}{pattern} cannot be listed: {error.strerror}.") from None
    if not urls:
        raise OutlastError(f"{where}{pattern} matches no object. Check the pattern.")
    if is_folder and not takes_any:
        if odd := next(
            (url for url in urls if kinds.suffix_of(url) and kinds.kind_named(url) not in kinds.COLUMNAR), None
        ):
            raise OutlastError(
                f"{where}{root} is not all Parquet or Arrow: it holds {odd}. Name its files, as in {root}/*.jsonl."
            )
        refuse_several_splits(root, urls, where, root)
    return Input(urls, root)


def _is_hidden(path: str, marks: str) -> bool:
    return any(name[0] in marks and "=" not in name for name in path.split("/") if name)


def _refuse_stored_tables(url: str, where: str) -> None:
    """As `refuse_table_formats`, for the folders above one object."""
    from ...formats import object_store

    protocol, _, path = url.partition("://")
    for depth in range(path.count("/"), 0, -1):
        folder = f"{protocol}://{'/'.join(path.split('/')[:depth])}"
        for marker, name in _TABLE_FORMATS.items():
            with contextlib.suppress(OSError):  # our key need not reach that far up
                if object_store.list_objects(f"{folder}/{marker}{'' if '/' in marker else '/*'}"):
                    raise _table_error(where, folder, name)


def _table_error(where: str, folder: str, name: str) -> OutlastError:
    return OutlastError(
        f"{where}{shown(folder)} is {name} table, whose files include deleted rows and old versions. "
        "Export it as Parquet."
    )


def natural_order(path: str) -> tuple[list[str | int], str]:
    """part-2 before part-10."""
    return [int(word) if place % 2 else word for place, word in enumerate(re.split(r"([0-9]+)", path))], path


def _in_folder(folder: str, where: str, relative: str) -> Input:
    if os.path.exists(os.path.join(folder, "dataset_dict.json")):
        splits = sorted(name for name in os.listdir(folder) if kinds.is_dataset(os.path.join(folder, name)))
        if len(splits) != 1:
            raise OutlastError(
                f"{where}{shown(folder)} holds the splits {some_of(splits)}. Name one, as in {relative}/SPLIT; or take "
                f"each with `matrix: {{split: [...]}}` and {relative}/$split."
            )
        folder = os.path.join(folder, splits[0])
    if kinds.is_dataset(folder):
        return Input(_of_dataset(folder, where), is_dataset=True)
    paths = _files_below(folder, "._")  # as Spark marks what is not data
    refuse_table_formats({folder, *map(os.path.dirname, paths)}, where)
    for path in paths:
        if os.access(path, os.R_OK) and not kinds.columnar_kind_in(path):
            raise OutlastError(
                f"{where}{shown(folder)} is a folder, but neither a Hugging Face dataset nor all Parquet or Arrow: "
                f"it holds {os.path.relpath(path, folder)}. Name its files, as in {relative}/*.jsonl; "
                "or use `files`."
            )
    refuse_several_splits(folder, paths, where, relative)
    return Input(paths, folder)


def _of_dataset(folder: str, where: str) -> list[str]:
    try:
        paths = datasets.data_files(folder)
    except DamagedError as error:
        raise OutlastError(f"{where}{shown(folder)} is {error}. Save it again.") from None
    if not paths:
        raise OutlastError(f"{where}{shown(folder)} has no records to split. Check the input.")
    if lacking := [path for path in paths if not os.path.isfile(path)]:
        raise missing(lacking[0], where)
    return paths


def _files_below(folder: str, hidden: str) -> list[str]:
    def fail(error: OSError) -> None:
        raise OutlastError(f"{shown(error.filename)} cannot be read: {error.strerror}.")

    paths = []
    for top, folders, files in os.walk(folder, onerror=fail, followlinks=True):
        folders[:] = [name for name in folders if name[0] not in hidden or "=" in name]
        paths += [os.path.join(top, name) for name in files if name[0] not in hidden]
    return sorted(paths, key=natural_order)


def refuse_table_formats(folders: set[str], where: str) -> None:
    """Raises OutlastError if a folder is, or lies within, a table whose files are not simply its rows."""
    seen: set[str] = set()
    for folder in sorted(folders):
        while folder not in seen:
            seen.add(folder)
            for marker, name in _TABLE_FORMATS.items():
                if glob.glob(os.path.join(glob.escape(folder), marker)):
                    raise _table_error(where, folder, name)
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
