"""A `map`'s output as Parquet, Arrow or a dataset. A part is a record batch, with the types that its own rows need."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from ....base.errors import OutlastError
from ....formats import extras
from ....formats.arrow import schemas, writers
from ....formats.arrow.columnar import Array, DataType, Field, Schema
from ....formats.arrow.schema_metadata import derived, without_row_labels
from ....formats.arrow.types import NO_COLUMNS, TypeConflictError, family_of, proven_type, widened
from ..encoding import Encoding, OutvotedError, Part, Writer, check_dicts
from ..shard_input import Batch
from .arrays import array_of, field_for, hint_from
from .pass_through import GivenColumns

_LARGEST_EXACT_FLOAT = 2**53
_MOST_SINGLES, _LARGEST_SINGLE_BYTES = 256, 1 << 16


class _Column(NamedTuple):
    """What the parts so far have shown of a column."""

    field: Field
    proven: DataType  # as `proven_type` has it
    values: int  # that are not null
    has_long_integers: bool = False  # that no float holds


class TableEncoding(Encoding):
    """A batch whose types cannot be joined with those before it fails, so that the rows at fault are found."""

    name = "record batches"
    columns: tuple[Field, ...] = ()

    def __init__(self, kind: str, given: Schema | None, outvoted: list[OutvotedError]) -> None:
        """`given` is the input's schema, if it has one. `outvoted` is why the shard has been started afresh."""
        self._arrow, self._kind, self._given = extras.pyarrow(kind), kind, given
        self._arrow.array([0])  # the first imports pandas, if that is installed, and no batch should wait for it
        self._seen: dict[str, _Column] = {}
        self._has_rows = False
        self._has_row_labels = given is not None and without_row_labels(given) is not given
        self._settled = {each.column: each for each in outvoted}
        self._dissent: dict[tuple[str, str], set[int]] = {}  # by column and family of types: the places of rows

    def encode(self, rows: list[Any], given: Batch) -> Part:
        if not rows:
            self._forget_row_labels()
            return Part(None, 0, 0)
        check_dicts(rows)
        source = None if self._given is None else GivenColumns(given.rows, self._given)
        keys = list(dict.fromkeys(itertools.chain(*rows))) or [NO_COLUMNS]
        fields, arrays = zip(*(self._column(str(key), [row.get(key) for row in rows], source) for key in keys))
        batch = self._arrow.RecordBatch.from_arrays(list(arrays), schema=self._arrow.schema(fields))
        self._admit(batch, given.start if len(given.rows) == 1 else None)
        if source and (source.has_moved or not source.is_in_order):
            self._forget_row_labels()
        return Part(batch, len(rows), writers.size_of(batch))

    def take_note(self, data: Any) -> None:
        self._admit(data, None)
        self._forget_row_labels()  # since nothing says whether its rows stayed in place

    def dump(self, parts: list[Any]) -> bytes:
        """A stream for each run of batches with one schema, so that a dictionary is not saved again and again."""
        sink, batches = self._arrow.BufferOutputStream(), [part for part in parts if part is not None]
        while batches:
            schema = batches[0].schema
            alike = list(itertools.takewhile(lambda batch: batch.schema.equals(schema, True), batches))  # noqa: B023
            with self._arrow.ipc.new_stream(sink, schema) as writer:
                for batch in alike:
                    writer.write_batch(batch)
            del batches[: len(alike)]
        saved: bytes = sink.getvalue().to_pybytes()
        return saved

    def load(self, saved: bytes) -> Iterator[Any]:
        source = self._arrow.BufferReader(saved)
        while source.tell() < len(saved):
            yield from self._arrow.ipc.open_stream(source)

    def open(self, path: str, columns: Any) -> Writer:
        given = self._arrow.schema([]) if self._given is None else self._given
        return _TableWriter(path, self._kind, derived(given, columns) if columns else given)

    def _forget_row_labels(self) -> None:
        if self._has_row_labels:
            self._given, self._has_row_labels = without_row_labels(self._given), False
            self.columns = tuple(field for field in self.columns)  # a new one, so that the output is written anew

    def _column(self, name: str, values: list[Any], source: GivenColumns | None) -> tuple[Field, Array]:
        arrow = self._arrow
        old = self._given.field(name) if self._given is not None and name in self._given.names else None
        try:
            if source and (untouched := source.find(name, values)):
                return untouched
            array = array_of(values, hint_from(old))
            if old is not None and arrow.types.is_dictionary(old.type) and array.type == old.type.value_type:
                array = _as_dictionary(array, old.type)
        except TypeConflictError as error:
            raise ValueError(f'"{name}" holds {error}, and a column has one type. Convert them') from None
        except (arrow.ArrowException, OverflowError) as error:
            raise ValueError(f'"{name}" has a value that a table cannot hold ({error}). Convert it') from None
        return field_for(name, array.type, array.null_count > 0, old), array

    def _admit(self, batch: Any, place: int | None) -> None:
        """Raises ValueError, and changes nothing, if it does not fit. `place` is its row's, if it is of one row."""
        seen = {name: each._replace(field=each.field.with_nullable(True)) for name, each in self._seen.items()}
        for field, array in zip(batch.schema, batch.columns):
            seen[field.name] = self._joined(field, array, place)
        self._seen, self._has_rows = seen, True
        columns = tuple(each.field for name, each in seen.items() if name != NO_COLUMNS or len(seen) == 1)
        if len(columns) != len(self.columns) or not all(map(_is_same, columns, self.columns)):
            self.columns = columns

    def _joined(self, field: Field, array: Array, place: int | None) -> _Column:
        name, own, settled = field.name, proven_type(array), self._settled.get(field.name)
        first = field.with_nullable(field.nullable or self._has_rows)
        before = self._seen.get(name) or _Column(first, settled.kind if settled else self._arrow.null(), 0)
        has_long_integers = before.has_long_integers or self._has_long_integers(array)
        try:
            proven = widened(before.proven, own)
            if has_long_integers and self._arrow.types.is_floating(proven):
                raise TypeConflictError
        except TypeConflictError:
            if place is not None:
                self._count_dissent(name, own, place, max(before.values, settled.votes if settled else 0))
            raise ValueError(
                f'"{name}" is {own} here, but {before.proven} in other rows. A column has one type, so convert it'
            ) from None
        joined = schemas.common_field(before.field, field)
        values = before.values + len(array) - array.null_count
        return _Column(self._arrow.field(name, proven) if joined is None else joined, proven, values, has_long_integers)

    def _has_long_integers(self, array: Array) -> bool:
        if str(array.type) not in ("int64", "uint64"):
            return False
        return any(
            abs(each or 0) > _LARGEST_EXACT_FLOAT for each in self._arrow.compute.min_max(array).as_py().values()
        )

    def _count_dissent(self, name: str, kind: DataType, place: int, against: int) -> None:
        places = self._dissent.setdefault((name, family_of(kind)), set())
        places.add(place)
        if len(places) > against:
            raise OutvotedError(name, kind, len(places))


def _is_same(field: Field, other: Field) -> bool:
    return bool(field.equals(other, check_metadata=True))


def _as_dictionary(array: Array, given: DataType) -> Array:
    """Unless the categories have an order, which new values lack, or are too many for its indices."""
    encoded = array.dictionary_encode()
    has_room = len(encoded.dictionary) < 2 ** (given.index_type.bit_width - 1)
    return encoded.cast(given) if has_room and not given.ordered else array


class _TableWriter:
    """Brings each part to the shard's schema, and joins those of single rows, which each cost kilobytes."""

    def __init__(self, path: str, kind: str, schema: Schema) -> None:
        self._schema = schema
        self._singles: list[Any] = []
        with _naming_faults():
            self._writer = writers.open_writer(path, kind, schema)

    def add(self, data: Any) -> None:
        if data is None:
            return
        with _naming_faults():
            batch = schemas.conform(data, self._schema)
            is_single = len(batch) == 1 and writers.size_of(batch) < _LARGEST_SINGLE_BYTES
            if not is_single or len(self._singles) >= _MOST_SINGLES:
                self._write_singles()
            (self._singles.append if is_single else self._writer.add)(batch)

    def close(self) -> None:
        with _naming_faults(), contextlib.closing(self._writer):
            self._write_singles()

    def _write_singles(self) -> None:
        arrow, batches, self._singles = extras.pyarrow(), self._singles, []
        with contextlib.suppress(arrow.ArrowException):  # as when their dictionaries are too large together
            batches = arrow.Table.from_batches(batches, self._schema).combine_chunks().to_batches() if batches else []
        for batch in batches:
            self._writer.add(batch)


@contextlib.contextmanager
def _naming_faults() -> Iterator[None]:
    try:
        yield
    except extras.pyarrow().ArrowException as error:
        raise OutlastError(f"its rows do not make a table ({error}). Give that column another type") from None
