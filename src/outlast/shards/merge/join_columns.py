"""Joins outputs that are Parquet, Arrow or Hugging Face datasets."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from ...base.errors import OutlastError
from ...formats import extras, kinds
from ...formats.arrow import datasets, schemas, writers
from ...formats.arrow.columnar import BATCH_BYTES, Batch, ColumnarFile, Schema
from ...formats.compression import DamagedError
from ...formats.text.textfile import shown

_REMEDY = "Fix the script, and use --redo."
_BYTES_OF_AN_EMPTY_BATCH = 1000  # about


def join_columns(paths: list[str], draft: str, kind: str, check_wanted: Callable[[], None], is_inferred: bool) -> None:
    """`check_wanted` raises if the merge is no longer wanted. `is_inferred` holds of the types in a `map`'s outputs."""
    outputs = {path: _open(path, kind) for path in paths}
    unit = "us" if any(file.int96_unit == "us" for files in outputs.values() for file in files) else "ns"
    filled = {path: [file.in_unit(unit) for file in files if _has_rows(file)] for path, files in outputs.items()}
    # The types of an output without rows are often a guess.
    files = [file for own in filled.values() for file in own] or [file for own in outputs.values() for file in own][:1]
    try:
        schema = _schema_of(files, is_inferred)
    except (schemas.SchemaMismatchError, extras.pyarrow().ArrowException) as error:
        raise OutlastError(f"{error}. Make them agree, and use --redo.") from None
    try:
        if kind == kinds.DATASET:
            _write_dataset(filled, draft, schema, check_wanted)
        else:
            batches = _read_ahead(_batches(files, schema, check_wanted))
            writers.write(draft, kind, schema, batches, bool(files) and files[0].is_stream)
    except extras.pyarrow().ArrowException as error:
        raise OutlastError(f"the outputs from {shown(paths[0])} on cannot be joined ({error}). {_REMEDY}") from None


def _schema_of(files: list[ColumnarFile], is_inferred: bool) -> Schema:
    if not files:
        return extras.pyarrow().schema([])
    if is_inferred:
        return schemas.loosely_unified(files)
    return schemas.unified(files)


def _open(path: str, kind: str) -> list[ColumnarFile]:
    own = kinds.columnar_kind_in(path)
    if own is None:
        raise OutlastError(f"{shown(path)} is not {'a dataset' if kind == kinds.DATASET else kind.title()}. {_REMEDY}")
    try:
        return datasets.open_files(path) if own == kinds.DATASET else [ColumnarFile(path, own)]
    except DamagedError as error:
        raise OutlastError(f"{shown(path)} is {error}. {_REMEDY}") from None


def _has_rows(file: ColumnarFile) -> bool:
    return next(_batches([file], file.schema, lambda: None), None) is not None


def _batches(files: list[ColumnarFile], schema: Schema, check_wanted: Callable[[], None]) -> Iterator[Batch]:
    for file in files:
        try:
            for batch in file.batches():
                check_wanted()
                yield schemas.conform(batch, schema)
        except DamagedError as error:
            raise OutlastError(f"{shown(file.path)} is {error}. Run that shard again with --redo.") from None


def _read_ahead(batches: Iterator[Batch]) -> Iterator[Batch]:
    """A row group is read by a thread while the one before it is written."""

    def read_group() -> list[Batch]:
        group, size = [], 0
        while size < BATCH_BYTES and (batch := next(batches, None)) is not None:
            group.append(batch)
            size += writers.size_of(batch) + _BYTES_OF_AN_EMPTY_BATCH
        return group

    with ThreadPoolExecutor(1) as thread:
        reading = thread.submit(read_group)
        while group := reading.result():
            reading = thread.submit(read_group)
            yield from group


def _write_dataset(
    outputs: dict[str, list[ColumnarFile]], draft: str, schema: Schema, check_wanted: Callable[[], None]
) -> None:
    """Like any merge of folders it holds one for each shard. The description at its top makes them one dataset."""
    names = []
    for place, (path, files) in enumerate(outputs.items()):
        folder = os.path.join(draft, f"shard-{place:05}")
        if os.path.isdir(path):  # with whatever else the task put there
            shutil.copytree(path, folder, symlinks=True, ignore=shutil.ignore_patterns("*.arrow"))
        writers.write(folder, kinds.DATASET, schema, _batches(files, schema, check_wanted))
        names += [os.path.join(os.path.basename(folder), datasets.DATA_FILE)] if files else []
    datasets.describe(draft, names or [os.path.join("shard-00000", datasets.DATA_FILE)], schema)
