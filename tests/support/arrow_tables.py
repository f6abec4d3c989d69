"""Random Arrow tables, and a comparison in which NaN equals NaN."""

import decimal
import uuid

import pyarrow as pa

FLOATS = [0.0, -0.0, 0.5, 0.1, 1e4, float("nan"), float("inf")]
WORDS = ["", " a", "é\n", "nan", "日本", "x" * 40]


def _integers(kind, low, high, step=1):
    storage = pa.int32() if kind.bit_width == 32 else pa.int64()
    return lambda rng, count: pa.array(_some(rng, count, lambda: rng.randrange(low, high, step)), storage).view(kind)


def _choices(kind, values):
    return lambda rng, count: pa.array(_some(rng, count, lambda: rng.choice(values)), kind)


def _some(rng, count, make):
    share = rng.choice([0, 0.3, 0.9])
    return [None if rng.random() < share else make() for _ in range(count)]


def _small_floats(kind):
    return lambda rng, count: _choices(pa.float32(), FLOATS)(rng, count).cast(kind)


def _dictionary(rng, count):
    indices = _choices(pa.int8(), [0, 2, 3])(rng, count)
    return pa.DictionaryArray.from_arrays(indices, ["low", "unused", "high", "extreme"], ordered=rng.random() < 0.5)


def _tensors(rng, count):
    storage = pa.array([[rng.randrange(9) for _ in range(4)] for _ in range(count)], pa.list_(pa.int16(), 4))
    return pa.fixed_shape_tensor(pa.int16(), [2, 2]).wrap_array(storage)


LEAVES = [
    lambda rng, count: pa.nulls(count),
    _choices(pa.bool_(), [True, False]),
    _choices(pa.int8(), [-128, 0, 1, 127]),
    _choices(pa.int32(), [-1, 2**31 - 1]),
    _choices(pa.uint64(), [0, 2**64 - 1]),
    _small_floats(pa.float16()),
    _small_floats(pa.float32()),
    _choices(pa.float64(), FLOATS),
    _choices(pa.string(), WORDS),
    _choices(pa.large_string(), WORDS),
    _choices(pa.binary(), [b"", b"\xff\0"]),
    _choices(pa.binary(2), [b"ab", b"\xff\0"]),
    _choices(pa.decimal128(30, 3), [decimal.Decimal("1.100"), decimal.Decimal("-" + "9" * 24)]),
    _choices(pa.uuid(), [uuid.UUID(int=1).bytes, uuid.UUID(int=2**127).bytes]),
    _choices(pa.json_(), ['{"a":  1}', "[]"]),
    _integers(pa.date32(), -(2**30), 2**30),
    _integers(pa.date32(), 0, 20_000),
    _integers(pa.time32("ms"), 0, 86_400_000),
    _integers(pa.time64("ns"), 0, 3000),
    _integers(pa.timestamp("ns"), -(2**62), 2**62),
    _integers(pa.timestamp("ms", "UTC"), -(2**50), 2**50),
    _integers(pa.timestamp("us", "Europe/Zurich"), 0, 2**51),
    _integers(pa.duration("ns"), -(2**62), 2**62),
    _integers(pa.duration("s"), -(2**62), 2**62),
    _dictionary,
]


def _array(rng, count, depth):
    shape = rng.choice(["leaf", "leaf", "list", "large_list", "struct", "map"]) if depth else "leaf"
    if shape == "leaf":
        return rng.choice(LEAVES)(rng, count)
    is_null = pa.array([each is None for each in _some(rng, count, object)], pa.bool_())
    if shape == "struct":
        return pa.StructArray.from_arrays([_array(rng, count, depth - 1) for _ in "ab"], ["a", "b"], mask=is_null)
    offsets = [0]
    for null in is_null.to_pylist():
        offsets.append(offsets[-1] + (0 if null else rng.randrange(3)))
    items = _array(rng, offsets[-1], depth - 1)
    if shape == "map":
        keys = pa.array([rng.choice("kl") for _ in items], pa.string())
        return pa.MapArray.from_arrays(offsets, keys, items, mask=is_null)
    return (pa.ListArray if shape == "list" else pa.LargeListArray).from_arrays(offsets, items, mask=is_null)


def random_table(rng, columns=6):
    """Its first column numbers the rows."""
    count = rng.randrange(1, 40)
    arrays = [pa.array(range(count), pa.int16()), *(_array(rng, count, 2) for _ in range(columns))]
    arrays += [_tensors(rng, count)] * rng.randrange(2)
    fields = [
        pa.field(f"c{place}", array.type, bool(array.null_count or rng.randrange(2)), {"unit": f"u{place}"})
        for place, array in enumerate(arrays)
    ]
    return pa.Table.from_arrays(arrays, schema=pa.schema(fields, {"licence": "MIT"}))


def exact_values(array):
    """Floats and times as the integers that they are stored as."""
    if isinstance(array, pa.ChunkedArray):
        return [value for chunk in array.chunks for value in exact_values(chunk)]
    kind = array.type
    if isinstance(array, pa.ExtensionArray):
        return exact_values(array.storage)
    if pa.types.is_dictionary(kind):
        return exact_values(array.dictionary.take(array.indices))
    if pa.types.is_struct(kind):
        rows = zip(array.is_valid().to_pylist(), *map(exact_values, array.flatten()), strict=True)
        return [row if is_valid else None for is_valid, *row in rows]
    if hasattr(array, "values") and not pa.types.is_run_end_encoded(kind):
        return [exact_values(cell.values) if cell.is_valid else None for cell in array]
    if (pa.types.is_floating(kind) or pa.types.is_temporal(kind)) and kind.bit_width <= 64:
        return array.view(f"int{kind.bit_width}").to_pylist()
    return array.to_pylist()


def assert_same(table, expected):
    assert table.schema.equals(expected.schema, check_metadata=True), f"{table.schema}\n{expected.schema}"
    for column, wanted in zip(table.columns, expected.columns, strict=True):
        assert exact_values(column) == exact_values(wanted)
