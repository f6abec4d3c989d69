"""One schema for several files. A column that is all null in one takes its type from the others."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping, Sequence
from typing import Any

from ..base.errors import OutlastError
from . import extras
from .columnar import Batch, ColumnarFile, Schema
from .textfile import shown

FEATURES_KEY = b"huggingface"


class SchemaMismatchError(OutlastError):
    """Two files whose columns cannot be joined. The caller adds the remedy."""


def unified(files: Sequence[ColumnarFile]) -> Schema:
    first = files[0]
    if all(
        file.schema.equals(first.schema) and features_of(file.schema) == features_of(first.schema) for file in files
    ):
        return first.schema
    for file in files:
        if sorted(file.schema.names) != sorted(first.schema.names) or len(set(file.schema.names)) < len(file.schema):
            raise _mismatch(file, first)
    fields, features = [], {}
    for name in first.schema.names:
        field, typed = _widest(files, name)
        fields.append(field)
        features[name] = _feature(typed, name)
    # Without the first file's metadata: what pandas noted there would override the widened types.
    return with_features(extras.pyarrow().schema(fields), features if all(features.values()) else {})


def of_rows(rows: list[dict[str, Any]], given: Schema) -> Schema:
    """A column keeps the type that it was `given`, such as int32, where that holds its values as they are."""
    arrow, fields = extras.pyarrow(), []
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name) for row in rows]
        is_kept = name in given.names and _holds(given.field(name).type, values)
        try:
            fields.append(arrow.field(name, given.field(name).type if is_kept else arrow.array(values).type))
        except (arrow.ArrowException, OverflowError) as error:
            raise SchemaMismatchError(f'the values of "{name}" are of no one type ({error}). Convert them') from None
    return arrow.schema(fields)


def _holds(kind: Any, values: list[Any]) -> bool:
    arrow = extras.pyarrow()
    try:
        back = arrow.array(values, kind).to_pylist()
    except (arrow.ArrowException, TypeError, ValueError, OverflowError):
        return False
    return all(type(one) is type(other) for one, other in zip(back, values)) and back == values


def loosely_unified(found: Sequence[Schema], given: Schema) -> Schema:
    """For types that were inferred: whole numbers may widen to floats, and columns may be absent."""
    schema = extras.pyarrow().unify_schemas([each.remove_metadata() for each in found], promote_options="permissive")
    kept = [name for name in given.names if name in schema.names and schema.field(name).type == given.field(name).type]
    return with_features(schema, {name: feature for name, feature in features_of(given).items() if name in kept})


def conform(batch: Batch, schema: Schema, constants: Mapping[str, Any] | None = None) -> Batch:
    """`constants` are the values of columns that the batch lacks."""
    arrow = extras.pyarrow()
    if batch.schema.equals(schema):
        return batch
    columns = []
    for field in schema:
        if field.name not in batch.schema.names:
            columns.append(arrow.repeat(arrow.scalar((constants or {}).get(field.name), field.type), len(batch)))
        elif (column := batch.column(field.name)).null_count == len(batch):
            columns.append(arrow.nulls(len(batch), field.type))
        else:
            columns.append(column if column.type == field.type else arrow.array(column.to_pylist(), field.type))
    return arrow.RecordBatch.from_arrays(columns, schema=schema)


def features_of(schema: Schema) -> dict[str, Any]:
    """What Hugging Face knows of the columns beyond their types, such as the names of classes."""
    noted = json.loads((schema.metadata or {}).get(FEATURES_KEY, b"{}"))
    return dict(noted.get("info", {}).get("features") or {})


def with_features(schema: Schema, features: dict[str, Any]) -> Schema:
    noted = {FEATURES_KEY: json.dumps({"info": {"features": features}}).encode()} if features else {}
    return schema.with_metadata((schema.metadata or {}) | noted)


def to_text(schema: Schema) -> str:
    return base64.b64encode(schema.serialize().to_pybytes()).decode()


def from_text(text: str) -> Schema:
    arrow = extras.pyarrow()
    return arrow.ipc.read_schema(arrow.py_buffer(base64.b64decode(text)))


def _widest(files: Sequence[ColumnarFile], name: str) -> tuple[Any, list[ColumnarFile]]:
    """The column's field, and the files that have it in just that type."""
    try:
        field = _joined(files, name)
    except SchemaMismatchError:  # pandas writes a column of nothing as floats
        files = [file for file in files if not file.is_all_null(name)] or files[:1]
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
