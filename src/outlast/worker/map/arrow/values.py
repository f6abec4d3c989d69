"""Arrow's values as a `map`'s function is given them. Two values that differ never look the same."""

from __future__ import annotations

import contextlib
from typing import Any

from ....formats import extras
from ....formats.arrow.columnar import Array
from ....formats.arrow.types import family_of, plain_array, types_within

# pyarrow rounds these without a word, or gives objects that cannot be pickled.
_DOUBTFUL_TYPES = ("time64[ns]", "date64[ms]", "month_", "day_time_")
_IN_NANOSECONDS, _MISSING_TO_PANDAS = ("timestamp[ns", "duration[ns"), -(2**63)


class ArrowValue:
    """Stands for a value that Python cannot hold, such as a date in the year 20,000. It may be put in any row."""

    def __init__(self, array: Array) -> None:
        """`array` holds just the value."""
        arrow = extras.pyarrow()
        batch, sink = arrow.record_batch([arrow.concat_arrays([array])], [""]), arrow.BufferOutputStream()
        with arrow.ipc.new_stream(sink, batch.schema) as writer:
            writer.write_batch(batch)
        self._stream: bytes = sink.getvalue().to_pybytes()

    @property
    def array(self) -> Array:
        return extras.pyarrow().ipc.open_stream(self._stream).read_next_batch().column(0)

    @property
    def scalar(self) -> Any:
        return self.array[0]

    def __repr__(self) -> str:
        return f"<a {self.array.type} that Python cannot hold>"

    def __str__(self) -> str:
        with contextlib.suppress(extras.pyarrow().ArrowException, ValueError):
            if "out of range" not in (text := str(self.array.cast("string")[0].as_py())):
                return text
        raise TypeError(f"a row holds {self!r}, and text cannot either. Merge into Parquet or Arrow")


def values_of(array: Array) -> list[Any]:
    arrow = extras.pyarrow()
    if not _is_doubtful(array):
        with contextlib.suppress(arrow.ArrowException, ValueError, OverflowError, KeyError):
            values: list[Any] = array.to_pylist()
            return values
    if (plain := plain_array(array)) is not array:
        return values_of(plain)
    family = family_of(array.type)
    if family == "lists":
        return [values_of(cell.values) if cell.is_valid else None for cell in array]
    if family == "maps":
        return [list(zip(*map(values_of, cell.values.flatten()))) if cell.is_valid else None for cell in array]
    if family == "dicts" and len(names := dict.fromkeys(field.name for field in array.type)) == array.type.num_fields:
        rows = zip(array.is_valid().to_pylist(), *map(values_of, array.flatten()))
        return [dict(zip(names, row)) if is_valid else None for is_valid, *row in rows]
    return [_one_value(array.slice(place, 1)) for place in range(len(array))]


def _is_doubtful(array: Array) -> bool:
    if str(array.type).startswith(_IN_NANOSECONDS):
        return bool(extras.pyarrow().compute.min(array.view("int64")).as_py() == _MISSING_TO_PANDAS)
    return any(str(kind).startswith(_DOUBTFUL_TYPES + _IN_NANOSECONDS) for kind in types_within(array.type))


def _one_value(array: Array) -> object:
    arrow = extras.pyarrow()
    with contextlib.suppress(arrow.ArrowException, ValueError, OverflowError, TypeError, KeyError):
        value = array[0].as_py()
        if value is None:
            return None
        if type(value).__name__ != "NaTType" and "interval" not in str(array.type):
            return value if arrow.array([value], array.type).equals(array) else ArrowValue(array)
    return ArrowValue(array)
