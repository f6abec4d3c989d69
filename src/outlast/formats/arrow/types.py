"""Arrow's types: which of them can hold the values of others, and how an array is brought to a wider one."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from .. import extras
from .columnar import Array, DataType, Field

# Parquet cannot count rows, or structs, that have no columns. This one stands in, until another column comes.
NO_COLUMNS = "__no_columns__"

# The types of one family can be joined without changing what a value means. They go by the start of their names.
_FAMILIES = {
    "numbers": ("int", "uint", "halffloat", "float", "double"),
    "text": ("string", "large_string"),
    "bytes": ("binary", "large_binary", "fixed_size_binary"),
    "decimals": ("decimal",),
    "timestamps": ("timestamp",),
    "dates": ("date",),
    "times": ("time32", "time64"),
    "durations": ("duration",),
    "lists": ("list", "large_list", "fixed_size_list"),
    "dicts": ("struct",),
    "maps": ("map",),
}


class TypeConflictError(ValueError):
    """No one type holds the values of both of two types."""


def family_of(kind: DataType) -> str:
    name = str(kind)
    return next((family for family, starts in _FAMILIES.items() if name.startswith(starts)), name)


def is_list(kind: DataType) -> bool:
    return family_of(kind) == "lists"


def plain_type(kind: DataType) -> DataType:
    """The type of the values behind a dictionary or an extension type."""
    arrow = extras.pyarrow()
    if isinstance(kind, arrow.BaseExtensionType):
        return plain_type(kind.storage_type)
    return plain_type(kind.value_type) if arrow.types.is_dictionary(kind) else kind


def plain_array(array: Array) -> Array:
    arrow = extras.pyarrow()
    if isinstance(array, arrow.ExtensionArray):
        return plain_array(array.storage)
    return plain_array(array.dictionary_decode()) if isinstance(array, arrow.DictionaryArray) else array


def types_within(kind: DataType) -> Iterator[DataType]:
    """It, and all that it is made of."""
    yield kind
    plain = plain_type(kind)
    if plain is not kind:
        yield plain
    for place in range(plain.num_fields):
        yield from types_within(plain.field(place).type)


def proven_type(array: Array) -> DataType:
    """Its type, with `null` for each part that holds no value. The type of such a part may be only a guess."""
    arrow, kind = extras.pyarrow(), array.type
    if array.null_count == len(array):
        return arrow.null()
    if is_list(kind):
        inner = proven_type(array.flatten())
        return kind if inner == kind.value_type else arrow.list_(inner)
    if arrow.types.is_struct(kind):
        inner = list(map(proven_type, array.flatten()))
        if inner != [field.type for field in kind]:
            return arrow.struct([(field.name, each) for field, each in zip(kind, inner)])
    return kind


def widened(one: DataType, other: DataType) -> DataType:
    """A type for the values of both: integers may become floats, and structs gain fields. Raises TypeConflictError."""
    arrow = extras.pyarrow()
    if one == other or arrow.types.is_null(other):
        return one
    if arrow.types.is_null(one):
        return other
    one, other = plain_type(one), plain_type(other)
    family = family_of(one)
    if family != family_of(other):
        raise TypeConflictError(f"{one} and {other}")
    if family == "lists":
        return arrow.list_(widened(one.value_type, other.value_type))
    if family == "maps":
        return arrow.map_(widened(one.key_type, other.key_type), widened(one.item_type, other.item_type))
    if family == "dicts":
        return _widened_struct(one, other)
    return _widened_simple(one, other)


def _widened_simple(one: DataType, other: DataType) -> DataType:
    arrow = extras.pyarrow()
    if arrow.uint64() in (one, other) and arrow.types.is_integer(one) and arrow.types.is_integer(other):
        return arrow.uint64()  # as for hashes, of which some are small. pyarrow would choose int64
    if arrow.types.is_timestamp(one) and one.tz and other.tz and one.tz != other.tz:
        one, other = arrow.timestamp(one.unit, "UTC"), arrow.timestamp(other.unit, "UTC")
    try:
        schemas = [arrow.schema([("", one)]), arrow.schema([("", other)])]
        return arrow.unify_schemas(schemas, promote_options="permissive").field(0).type
    except arrow.ArrowException:
        raise TypeConflictError(f"{one} and {other}") from None


def _widened_struct(one: DataType, other: DataType) -> DataType:
    arrow = extras.pyarrow()
    types = {field.name: field.type for field in one}
    for field in other:
        types[field.name] = widened(types.get(field.name, arrow.null()), field.type)
    return arrow.struct([(name, kind) for name, kind in types.items() if name != NO_COLUMNS or len(types) == 1])


def converted(array: Array, kind: DataType) -> Array:
    """To a type that `widened` has given. Raises pyarrow's error if a value would change."""
    arrow = extras.pyarrow()
    if array.type == kind:
        return array
    if array.null_count == len(array):
        return arrow.nulls(len(array), kind)
    array = plain_array(array)
    if arrow.types.is_struct(kind):
        own = dict(zip((field.name for field in array.type), array.flatten()))
        inner = [converted(own.get(field.name, arrow.nulls(len(array))), field.type) for field in kind]
        return struct_array(inner, list(kind), array.is_null())
    if is_list(kind):
        return list_array(array.value_lengths().to_pylist(), converted(array.flatten(), kind.value_type), kind)
    if arrow.types.is_map(kind):
        pairs = array.view(arrow.list_(array.type.field(0)))
        keys, items = pairs.flatten().flatten()
        offsets = offsets_for(pairs.value_lengths().to_pylist())
        return arrow.MapArray.from_arrays(offsets, converted(keys, kind.key_type), converted(items, kind.item_type))
    return array.cast(kind)


def list_array(lengths: Sequence[int | None], items: Array, kind: DataType) -> Array:
    """Built, and not cast, since pyarrow's casts damage a struct with a field of nulls inside a list."""
    arrow = extras.pyarrow()
    if arrow.types.is_large_list(kind):
        return arrow.LargeListArray.from_arrays(offsets_for(lengths).cast("int64"), items, type=kind)
    if not arrow.types.is_fixed_size_list(kind):
        return arrow.ListArray.from_arrays(offsets_for(lengths), items, type=kind)
    filled = arrow.FixedSizeListArray.from_arrays(items, type=kind)
    places = itertools.count()
    return filled.take([None if each is None else next(places) for each in lengths]) if None in lengths else filled


def struct_array(columns: list[Array], fields: list[Field], is_null: Array) -> Array:
    return extras.pyarrow().StructArray.from_arrays(columns, fields=fields, mask=is_null)


def offsets_for(lengths: Sequence[int | None]) -> Array:
    """Of lists with these lengths, where None is a null list."""
    ends = list(itertools.accumulate((length or 0 for length in lengths), initial=0))
    starts = [None if length is None else start for length, start in zip(lengths, ends)]
    return extras.pyarrow().array([*starts, ends[-1]], "int32")
