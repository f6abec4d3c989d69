"""What other tools note in a schema's metadata. Notes on columns must stay true when columns come, go or change."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

from ...base.io.records import Json
from .. import extras
from .columnar import Field, Schema

_FEATURES, _PANDAS, _GEOPARQUET = b"huggingface", b"pandas", b"geo"
# Each is a copy of the whole schema, which its tool trusts over the file's own. It would hide a new column.
_COPIES_OF_THE_SCHEMA = (
    b"org.apache.spark.sql.parquet.row.metadata",
    b"parquet.avro.schema",
    b"avro.schema",
    b"parquet.proto.descriptor",
    b"iceberg.schema",
)


def features_of(schema: Schema) -> Json:
    """What Hugging Face knows of the columns beyond their types, such as the names of classes."""
    return dict(_note(schema, _FEATURES).get("info", {}).get("features") or {})


def with_features(schema: Schema, features: Json) -> Schema:
    noted = {_FEATURES: json.dumps({"info": {"features": features}}).encode()} if features else {}
    return schema.with_metadata((schema.metadata or {}) | noted)


def derived(given: Schema, fields: Sequence[Field]) -> Schema:
    """A schema of these fields, with as much of the `given` one's metadata as still holds."""
    arrow, old = extras.pyarrow(), {field.name: field for field in given}
    kept = {field.name for field in fields if field.name in old and _is_alike(field, old[field.name])}
    if len(kept) == len(old) == len(fields):
        return arrow.schema(fields, given.metadata)
    metadata = {key: value for key, value in (given.metadata or {}).items() if key not in _COPIES_OF_THE_SCHEMA}
    for key, narrow in _NARROWERS.items():
        if metadata.pop(key, None) and (note := _note(given, key)) and (note := narrow(note, kept)):
            metadata[key] = json.dumps(note).encode()
    return arrow.schema(fields, metadata)


def without_row_labels(schema: Schema) -> Schema:
    """pandas may note its index as a range, and not as a column. That is wrong once rows have moved."""
    note = _note(schema, _PANDAS)
    index = note.get("index_columns", [])
    if all(
        isinstance(each, str) or (each.get("start"), each.get("step"), each.get("name")) == (0, 1, None)
        for each in index
    ):
        return schema
    note["index_columns"] = [each for each in index if isinstance(each, str)]
    return schema.with_metadata(schema.metadata | {_PANDAS: json.dumps(note).encode()})


def for_several_files(schemas: Sequence[Schema]) -> Schema:
    """The first, without what it says of its own rows alone: their labels, and GeoParquet's summary of their shapes."""
    first = schemas[0]
    if any(_note(each, _PANDAS).get("index_columns") != _note(first, _PANDAS).get("index_columns") for each in schemas):
        first = without_row_labels(first)
    note = _note(first, _GEOPARQUET)
    if not note or all(_note(each, _GEOPARQUET) == note for each in schemas):
        return first
    for column in note.get("columns", {}).values():
        column.pop("bbox", None)
        column["geometry_types"] = []  # which means any
    return first.with_metadata(first.metadata | {_GEOPARQUET: json.dumps(note).encode()})


def _is_alike(field: Field, other: Field) -> bool:
    return bool(field.with_nullable(True).equals(other.with_nullable(True), check_metadata=True))


def _note(schema: Schema, key: bytes) -> Json:
    """Empty if it is absent, or is not a JSON object."""
    try:
        note = json.loads((schema.metadata or {}).get(key, b"{}"))
    except ValueError:
        return {}
    return note if isinstance(note, dict) else {}


def _features_for(note: Json, names: set[str]) -> Json:
    features = {name: each for name, each in (note.get("info", {}).get("features") or {}).items() if name in names}
    return {"info": {"features": features}} if features else {}


def _pandas_for(note: Json, names: set[str]) -> Json:
    columns = [each for each in note.get("columns", ()) if each.get("field_name", each.get("name")) in names]
    index = [each for each in note.get("index_columns", ()) if not isinstance(each, str) or each in names]
    return note | {"columns": columns, "index_columns": index}


def _geoparquet_for(note: Json, names: set[str]) -> Json:
    columns: dict[str, Any] = {name: each for name, each in note.get("columns", {}).items() if name in names}
    primary = note.get("primary_column")
    if not columns:
        return {}
    return note | {"columns": columns, "primary_column": primary if primary in columns else next(iter(columns))}


_NARROWERS: dict[bytes, Callable[[Json, set[str]], Json]] = {
    _FEATURES: _features_for,
    _PANDAS: _pandas_for,
    _GEOPARQUET: _geoparquet_for,
}
