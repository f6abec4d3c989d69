"""Hugging Face datasets, as `save_to_disk` writes them: Arrow streams, and two JSON files that describe them."""

from __future__ import annotations

import json
import os
from typing import Any

from ...base.errors import OutlastError
from ...base.io.records import Json
from ..compression import DamagedError
from ..kinds import ARROW, DATASET_INFO, DATASET_STATE, is_dataset
from .columnar import ColumnarFile, Schema
from .schema_metadata import features_of, with_features
from .types import types_within

DATA_FILE = "data-00000-of-00001.arrow"
# Arrow's types for which the `datasets` library has no feature, by the start of their names.
_UNKNOWN_TYPES = (
    *("map<", "list_view<", "large_list_view<", "dense_union<", "sparse_union<", "run_end_encoded<"),
    *("month_", "day_time_", "decimal32", "decimal64", "extension<"),
)
_KNOWN_EXTENSIONS = ("extension<arrow.json", "extension<datasets.")


def data_files(folder: str) -> list[str]:
    """In order. Other Arrow files there are caches that `Dataset.map` left."""
    try:
        return [os.path.join(folder, entry["filename"]) for entry in _load(folder, DATASET_STATE)["_data_files"]]
    except (KeyError, TypeError):
        raise DamagedError(f"a dataset whose {DATASET_STATE} names no data files") from None


def open_files(folder: str) -> list[ColumnarFile]:
    """With the dataset's features in their schemas."""
    try:
        files = [ColumnarFile(path, ARROW) for path in data_files(folder)]
    except FileNotFoundError as error:
        raise DamagedError(f"a dataset that lacks its {os.path.basename(error.filename)}") from None
    for file in files:
        file.schema = with_its_features(file.schema, folder)
    return files


def with_its_features(schema: Schema, folder: str) -> Schema:
    """The dataset's own description is newer than the one in its files."""
    features = (_load(folder, DATASET_INFO).get("features") if is_dataset(folder) else None) or {}
    return with_features(schema, features) if set(features) == set(schema.names) else schema


def check_types(schema: Schema) -> None:
    """Raises OutlastError rather than write a dataset that `load_from_disk` cannot open."""
    for field in schema:
        for name in map(str, types_within(field.type)):
            if name.startswith(_UNKNOWN_TYPES) and not name.startswith(_KNOWN_EXTENSIONS):
                raise OutlastError(
                    f'the column "{field.name}" holds {name}, which a Hugging Face dataset cannot. '
                    "End `merge` in .parquet or .arrow"
                )


def describe(folder: str, names: list[str], schema: Schema) -> None:
    """Make a dataset of Arrow streams that are in the folder."""
    state: Json = {
        "_data_files": [{"filename": name} for name in names],
        "_fingerprint": os.urandom(8).hex(),  # by which `Dataset.map` finds its cached results, so never another's
        "_format_columns": None,
        "_format_kwargs": {},
        "_format_type": None,
        "_output_all_columns": False,
        "_split": None,
    }
    features = features_of(schema)  # some may lack one, and then all are read from the files
    for name, content in (
        (DATASET_INFO, {"features": features if features.keys() == set(schema.names) else None}),
        (DATASET_STATE, state),
    ):
        with open(os.path.join(folder, name), "w") as file:
            json.dump(content, file, indent=2)


def _load(folder: str, name: str) -> Any:
    with open(os.path.join(folder, name), "rb") as file:
        try:
            return json.load(file)
        except ValueError as error:
            raise DamagedError(f"a dataset with a damaged {name} ({error})") from None
