"""Parquet's GEOMETRY and GEOGRAPHY columns. pyarrow reads them as plain bytes unless it is given a type for them."""

from __future__ import annotations

import contextlib
import functools
import json
from typing import Any

from .. import extras

_NAME = "geoarrow.wkb"


def register_if_in(parquet_schema: Any) -> None:
    """Only then, since the name can be registered once in a process, and the user's program may want it."""
    columns = (column for column in parquet_schema if column.physical_type == "BYTE_ARRAY")
    if any(str(column.logical_type).startswith(("Geometry", "Geography")) for column in columns):
        _register()


def _with_whole_crs(description: bytes) -> bytes:
    """pyarrow reads `srid:5070` as a number and its kind, and would write back only the number."""
    keys = json.loads(description or b"{}")
    if keys.get("crs_type") != "srid":
        return description
    del keys["crs_type"]
    return json.dumps(keys | {"crs": f"srid:{keys['crs']}"}).encode()


@functools.cache
def _register() -> None:
    arrow = extras.pyarrow()

    class Geometry(arrow.ExtensionType):  # type: ignore[misc,name-defined]
        """Carries the coordinate system along without reading it."""

        def __init__(self, storage: Any, description: bytes) -> None:
            self._description = description
            super().__init__(storage, _NAME)

        def __arrow_ext_serialize__(self) -> bytes:
            return self._description

        @classmethod
        def __arrow_ext_deserialize__(cls, storage: Any, description: bytes) -> Geometry:
            return cls(storage, _with_whole_crs(description))

    with contextlib.suppress(arrow.ArrowKeyError):  # GeoArrow's own library is loaded
        arrow.register_extension_type(Geometry(arrow.binary(), b"{}"))
