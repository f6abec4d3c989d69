"""The values that a `map`'s function has made, as Arrow arrays.

pyarrow's own guess can change a value without a word, as when it takes True among floats for 1.0, or a time among dates
for its day. So it is given only values of one kind. NumPy's arrays are joined whole, and keep their dtype.
"""

from __future__ import annotations

import contextlib
import datetime
import decimal
import itertools
import sys
from typing import Any

from ....formats import extras
from ....formats.arrow.columnar import Array, DataType, Field
from ....formats.arrow.types import (
    NO_COLUMNS,
    TypeConflictError,
    family_of,
    is_list,
    list_array,
    offsets_for,
    struct_array,
)
from ..json_rows import JsonNumber
from .values import ArrowValue

_KINDS: dict[str, type | tuple[type, ...]] = {  # subclasses come before their bases
    "booleans": bool,
    "numbers": (int, float, JsonNumber),
    "text": str,
    "bytes": (bytes, bytearray),
    "lists": (list, tuple),
    "dicts": dict,
    "timestamps": datetime.datetime,
    "dates": datetime.date,
    "times": datetime.time,
    "durations": datetime.timedelta,
    "decimals": decimal.Decimal,
}
_KINDS_BY_NAME = {"ndarray": "lists", "UUID": "text", "bool_": "booleans", "bool": "booleans"}  # without imports
_PAIR = 2


def array_of(values: list[Any], given: DataType | None = None) -> Array:
    """Of the `given` type, wherever that holds the values exactly. Raises TypeConflictError if they are mixed."""
    arrow, classes = extras.pyarrow(), set(map(type, values)) - {type(None)}
    if not classes:
        return arrow.nulls(len(values), given)
    if ArrowValue in classes:
        return _with_arrow_values(values)
    if len(kinds := sorted(set(map(_kind_of, classes)))) > 1:
        raise TypeConflictError(" and ".join(kinds))
    if isinstance(given, arrow.BaseExtensionType):
        return _extension(values, given)
    if given is not None and arrow.types.is_dictionary(given):
        given = given.value_type
    if kinds == ["lists"]:
        return _lists(values, given)
    if kinds == ["dicts"]:
        return _dicts(values, given)
    array = _simple(values, classes, kinds[0])
    is_numpy = any(hasattr(each, "dtype") for each in classes)
    return array if given is None or is_numpy else _as_given(array, given)


def is_described(field: Field) -> bool:
    """Whether its metadata gives it a type that we do not know, and so may not be true of other values."""
    return b"ARROW:extension:name" in (field.metadata or {})


def _kind_of(own: type) -> str:
    if kind := _KINDS_BY_NAME.get(own.__name__):
        return kind
    if hasattr(own, "dtype"):
        return {"datetime64": "NumPy's times", "timedelta64": "NumPy's durations"}.get(own.__name__, "numbers")
    for kind, bases in _KINDS.items():
        if issubclass(own, bases):
            return kind
    raise TypeError(f"a row holds {own.__name__}, which a table cannot. Convert it")


def _simple(values: list[Any], classes: set[type], kind: str) -> Array:
    arrow = extras.pyarrow()
    if JsonNumber in classes:
        values = [float(value.text) if isinstance(value, JsonNumber) else value for value in values]
    if kind == "text" and classes != {str}:
        values = [None if value is None else str(value) for value in values]
    if kind.startswith("NumPy"):  # NumPy finds their common unit, and None becomes its missing value
        numpy = sys.modules["numpy"]
        return arrow.array(numpy.array(values, numpy.result_type(*(each for each in values if each is not None))))
    if kind in ("timestamps", "times", "durations"):
        return _times([value for value in values if value is not None], values, kind)
    try:
        return arrow.array(values)
    except OverflowError:
        if classes != {int}:
            raise
        return arrow.array(values, "uint64")


def _times(present: list[Any], values: list[Any], kind: str) -> Array:
    """pandas' own may have nanoseconds."""
    arrow, is_aware = extras.pyarrow(), {getattr(value, "tzinfo", None) is not None for value in present}
    if len(is_aware) > 1:
        raise TypeConflictError("times with and without a zone")
    if kind == "times" and True in is_aware:
        raise TypeError("a row holds a time of day with a zone, which a table cannot. Convert it")
    array = arrow.array(values)
    if any(getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0) for value in present):
        return arrow.array(values, arrow.timestamp("ns", array.type.tz) if kind == "timestamps" else "duration[ns]")
    return array


def _as_given(array: Array, given: DataType) -> Array:
    arrow, own = extras.pyarrow(), array.type
    is_float = arrow.types.is_floating(own)
    if own == given or family_of(own) != family_of(given) or is_float != arrow.types.is_floating(given):
        return array
    if getattr(own, "tz", None) != getattr(given, "tz", None):
        return array
    with contextlib.suppress(arrow.ArrowException):
        narrowed = array.cast(given)
        back = narrowed.cast(own)
        if back.view("int64").equals(array.view("int64")) if is_float else back.equals(array):  # NaN equals nothing
            return narrowed
    return array


def _extension(values: list[Any], given: DataType) -> Array:
    is_uuid = given.extension_name == "arrow.uuid"
    if is_uuid and not all(value is None or type(value).__name__ == "UUID" for value in values):
        return array_of(values)
    storage = array_of([value and value.bytes for value in values] if is_uuid else values, given.storage_type)
    return given.wrap_array(storage) if storage.type == given.storage_type else storage


def _with_arrow_values(values: list[Any]) -> Array:
    kind = next(value for value in values if isinstance(value, ArrowValue)).array.type
    parts = [value.array if isinstance(value, ArrowValue) else array_of([value], kind) for value in values]
    if other := next((part.type for part in parts if part.type != kind), None):
        raise TypeConflictError(f"{kind} and {other}")
    return extras.pyarrow().concat_arrays(parts)


def _lists(values: list[Any], given: DataType | None) -> Array:
    arrow, present = extras.pyarrow(), [value for value in values if value is not None]
    if given is not None and arrow.types.is_map(given) and all(map(_is_pair, itertools.chain(*present))):
        return _maps(values, given)
    if given is not None and (not is_list(given) or is_described(given.value_field)):
        given = None
    filled = [value for value in present if len(value)] or present
    if _can_be_joined(filled):
        items = _from_numpy(sys.modules["numpy"].concatenate(filled))
    elif given is None and _are_entries(list(itertools.chain(*filled))):
        return _maps(values, None)
    else:
        items = array_of(list(itertools.chain(*filled)), None if given is None else given.value_type)
    lengths = _lengths_of(values)
    is_kept = given is not None and _fits(lengths, items, given)
    return list_array(lengths, items, given if is_kept else arrow.list_(items.type))


def _can_be_joined(values: list[Any]) -> bool:
    if not all(hasattr(value, "dtype") for value in values):
        return False
    return len({(value.dtype, value.shape[1:]) for value in values}) == 1


def _from_numpy(array: Any) -> Array:
    """Each axis after the first becomes a level of lists."""
    arrow = extras.pyarrow()
    if array.ndim == 1:
        return arrow.array(array)
    count, length, *rest = array.shape
    offsets = sys.modules["numpy"].arange(count + 1) * length
    items = _from_numpy(array.reshape(count * length, *rest))
    return arrow.ListArray.from_arrays(arrow.array(offsets).cast("int32"), items)


def _dicts(values: list[Any], given: DataType | None) -> Array:
    arrow = extras.pyarrow()
    names = list(dict.fromkeys(itertools.chain(*filter(None, values))))
    is_a_map = given is not None and arrow.types.is_map(given)
    if is_a_map or not all(isinstance(name, str) for name in names):
        return _maps([None if value is None else list(value.items()) for value in values], given if is_a_map else None)
    old = {field.name: field for field in given} if given is not None and arrow.types.is_struct(given) else {}
    fields, columns = [], []
    for name in names or [NO_COLUMNS]:
        own = [value.get(name) if value else None for value in values]
        columns.append(column := array_of(own, hint_from(old.get(name))))
        has_nulls = column.null_count > values.count(None)
        fields.append(field_for(name, column.type, has_nulls, old.get(name)))
    return struct_array(columns, fields, arrow.array([value is None for value in values]))


def hint_from(given: Field | None) -> DataType | None:
    return None if given is None else given.type


def field_for(name: str, kind: DataType, has_nulls: bool, given: Field | None) -> Field:
    """For values that the function has changed. What was `given` holds on, as far as they have its type."""
    if given is None or given.type != kind or is_described(given):
        return extras.pyarrow().field(name, kind)
    return given.with_nullable(given.nullable or has_nulls)


def _is_pair(value: object) -> bool:
    return isinstance(value, (tuple, list)) and len(value) == _PAIR


def _are_entries(items: list[Any]) -> bool:
    """Whether they are pairs that only a map can hold, as ("a", 1) is. That is how pyarrow gives a map's entries."""
    if not items or not all(type(item) is tuple and len(item) == _PAIR and item[0] is not None for item in items):
        return False
    filled = ((key, value) for key, value in items if value is not None)
    return any(isinstance(value, ArrowValue) or _kind_of(type(key)) != _kind_of(type(value)) for key, value in filled)


def _maps(values: list[Any], given: DataType | None) -> Array:
    pairs = list(itertools.chain(*filter(None, values)))
    keys = array_of([key for key, _ in pairs], None if given is None else given.key_type)
    items = array_of([item for _, item in pairs], None if given is None else given.item_type)
    return extras.pyarrow().MapArray.from_arrays(offsets_for(_lengths_of(values)), keys, items)


def _lengths_of(lists: list[Any]) -> list[int | None]:
    return [None if each is None else len(each) for each in lists]


def _fits(lengths: list[int | None], items: Array, given: DataType) -> bool:
    if items.type != given.value_type or (items.null_count and not given.value_field.nullable):
        return False
    return not hasattr(given, "list_size") or (given.list_size > 0 and set(lengths) <= {given.list_size, None})
