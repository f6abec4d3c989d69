"""One schema for several files. A column that is all null in one takes its type from the others."""

from __future__ import annotations

import base64
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from ...base.errors import OutlastError
from .. import extras
from ..text.textfile import shown
from .columnar import Batch, ColumnarFile, Field, Schema
from .schema_metadata import derived, features_of, for_several_files, with_features
from .types import NO_COLUMNS, TypeConflictError, converted, proven_type, widened


class SchemaMismatchError(OutlastError):
    """Two files whose columns cannot be joined. The caller adds the remedy."""


def unified(files: Sequence[ColumnarFile]) -> Schema:
    first = files[0]
    described = for_several_files([file.schema for file in files])
    if all(
        file.schema.equals(first.schema) and features_of(file.schema) == features_of(first.schema) for file in files
    ):
        return described
    for file in files:
        if sorted(file.schema.names) != sorted(first.schema.names) or len(set(file.schema.names)) < len(file.schema):
            raise _mismatch(file, first)
    fields, features = [], {}
    for name in first.schema.names:
        field, typed = _widest(files, name)
        fields.append(field)
        features[name] = _feature(typed, name)
    return with_features(derived(described, fields), {name: each for name, each in features.items() if each})


def loosely_unified(files: Sequence[ColumnarFile]) -> Schema:
    """For types that were inferred from values: whole numbers may widen to floats, and columns may be absent."""
    names = dict.fromkeys(name for file in files for name in file.schema.names)
    fields = [_loosely_joined(files, name) for name in names if name != NO_COLUMNS or len(names) == 1]
    return derived(for_several_files([file.schema for file in files]), fields)


def conform(batch: Batch, schema: Schema, constants: Mapping[str, Any] | None = None) -> Batch:
    """`constants` are the values of columns that the batch lacks."""
    arrow = extras.pyarrow()
    if batch.schema.equals(schema):
        return batch
    own = dict(zip(batch.schema.names, batch.columns))
    columns = []
    for field in schema:
        if field.name in own:
            columns.append(converted(own[field.name], field.type))
        elif (value := (constants or {}).get(field.name)) is None:
            columns.append(arrow.nulls(len(batch), field.type))
        else:
            columns.append(arrow.repeat(arrow.scalar(value, field.type), len(batch)))
    return arrow.RecordBatch.from_arrays(columns, schema=schema)


def common_field(one: Field, other: Field) -> Field | None:
    """None unless they have one type. Metadata that only one has is not true of the whole column."""
    if one.type != other.type:
        return None
    field = one.with_nullable(one.nullable or other.nullable)
    return field if one.metadata == other.metadata else field.remove_metadata()


def to_text(schema: Schema) -> str:
    return base64.b64encode(schema.serialize().to_pybytes()).decode()


def from_text(text: str) -> Schema:
    arrow = extras.pyarrow()
    return arrow.ipc.read_schema(arrow.py_buffer(base64.b64decode(text)))


def _loosely_joined(files: Sequence[ColumnarFile], name: str) -> Field:
    arrow = extras.pyarrow()
    holders = [file for file in files if name in file.schema.names]
    fields = [file.schema.field(name) for file in holders]
    if all(field.type == fields[0].type for field in fields):
        field = functools.reduce(common_field, fields)
        return field if len(holders) == len(files) else field.with_nullable(True)
    kind = arrow.null()
    for file in holders:
        try:
            kind = functools.reduce(widened, map(proven_type, file.arrays(name)), kind)
        except TypeConflictError:
            own = file.schema.field(name).type
            raise SchemaMismatchError(
                f'"{name}" is {own} in {shown(file.path)}, but {kind} in the shards before it'
            ) from None
    return arrow.field(name, kind)


def _is_all_null(file: ColumnarFile, name: str) -> bool:
    return all(array.null_count == len(array) for array in file.arrays(name))


def _widest(files: Sequence[ColumnarFile], name: str) -> tuple[Any, list[ColumnarFile]]:
    """The column's field, and the files that have it in just that type."""
    try:
        field = _joined(files, name)
    except SchemaMismatchError:  # pandas writes a column of nothing as floats
        files = [file for file in files if not _is_all_null(file, name)] or files[:1]
        field = _joined(files, name).with_nullable(True)
    return field, [file for file in files if file.schema.field(name).type == field.type]


def _joined(files: Sequence[ColumnarFile], name: str) -> Any:
    arrow = extras.pyarrow()
    field, source = files[0].schema.field(name), files[0]
    for file in files[1:]:
        try:
            wider = arrow.unify_schemas([arrow.schema([field]), arrow.schema([file.schema.field(name)])]).field(0)
        except arrow.ArrowException:
            raise _mismatch(file, source) from None
        field, source = wider, source if wider.type == field.type else file
    return field


def _feature(files: list[ColumnarFile], name: str) -> Any:
    described = [(file, feature) for file in files if (feature := features_of(file.schema).get(name))]
    labels = [(file, feature["names"]) for file, feature in described if "names" in feature]
    for file, names in labels:
        if names != labels[0][1]:
            raise SchemaMismatchError(
                f'the classes of "{name}" in {shown(file.path)} differ from those in {shown(labels[0][0].path)}'
            )
    return described[0][1] if described else None


def _mismatch(file: ColumnarFile, other: ColumnarFile) -> SchemaMismatchError:
    ours, theirs = (", ".join(f"{field.name}: {field.type}" for field in each.schema) for each in (file, other))
    return SchemaMismatchError(f"{shown(file.path)} has the schema ({ours}), but {shown(other.path)} has ({theirs})")
