"""Finds the columns that a `map`'s function has left alone, so that they keep their Arrow arrays.

It goes by value, since the function may copy, drop, repeat or reorder rows, and may change a list in place.
"""

from __future__ import annotations

import functools
import io
import itertools
import pickle
from typing import Any

from ....formats import extras
from ....formats.arrow.columnar import Array, Field, Schema
from ..shard_input import ArrowRow


class GivenColumns:
    """The columns of one batch of the input."""

    def __init__(self, rows: list[ArrowRow], schema: Schema) -> None:
        self._rows, self._schema = rows, schema
        self.is_in_order = False  # a column has been found with each of its values in its own place
        self.has_moved = False  # one has been found with its values in other places

    def find(self, name: str, values: list[Any]) -> tuple[Field, Array] | None:
        """The input's field and array for a column of the output, if all of its values are the input's."""
        if name not in self._rows[0].values:
            return None
        field = self._schema.field(name)
        if _content(values) == _content(self._values(name)):
            self.is_in_order = True
            return field, self._array(name)
        if (array := self._picked(name, values)) is None:
            return None
        self.has_moved = True
        return field.with_nullable(field.nullable or array.null_count > 0), array

    def _values(self, name: str) -> list[Any]:
        return [row.values[name] for row in self._rows]

    @functools.cached_property
    def _slices(self) -> list[Any]:
        """Of the record batches that the rows were read in. The rows follow each other."""
        groups = (list(group) for _, group in itertools.groupby(self._rows, lambda row: id(row.source)))
        return [group[0].source.slice(group[0].place, len(group)) for group in groups]

    def _array(self, name: str) -> Array:
        arrays = [each.column(name) for each in self._slices]
        return arrays[0] if len(arrays) == 1 else extras.pyarrow().concat_arrays(arrays)

    def _picked(self, name: str, values: list[Any]) -> Array | None:
        arrow, array = extras.pyarrow(), self._array(name)
        places = {_content(value): place for place, value in enumerate(self._values(name))}
        parts = []
        for value in values:  # one by one, since `take` does not know every type
            if (place := places.get(_content(value))) is not None:
                parts.append(array.slice(place, 1))
            elif value is None:
                parts.append(arrow.nulls(1, array.type))
            else:
                return None
        return arrow.concat_arrays(parts)


def _content(value: object) -> bytes:
    """Equal only for the same types and values. To `==`, 1 is 1.0 and True, and NaN is not NaN."""
    pickler = pickle.Pickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.fast = True  # or it would matter which equal values are one object
    pickler.dump(value)
    return buffer.getvalue()
