"""Parquet and Arrow files, read in small batches so that memory does not grow with the file."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import mmap
from collections.abc import Iterator
from typing import Any, NamedTuple

from .. import extras
from ..compression import CHUNK, DamagedError
from ..kinds import ARROW_FILE, PARQUET, head_of
from ..urls import is_url, open_bytes

BATCH_ROWS = 1024
BATCH_BYTES = 8 << 20
_NANOSECOND_YEARS = range(1678, 2262)

# pyarrow's classes, since it may not be installed.
Schema = Any
Batch = Any
Array = Any
Field = Any
DataType = Any
_NAME = "geoarrow.wkb"


class Block(NamedTuple):
    """A row group of Parquet, or a record batch of Arrow: where reading can begin."""

    number: int
    first_row: int


FIRST_BLOCK = Block(0, 0)


class ColumnarFile:
    """Raises DamagedError for what is not a whole file of its kind."""

    def __init__(self, path: str, kind: str, int96_unit: str | None = None) -> None:
        """Without a unit for Parquet's old timestamps, it takes the finest that holds them all."""
        self.path, self._is_parquet = path, kind == PARQUET
        self._arrow = extras.pyarrow(PARQUET if self._is_parquet else "arrow")
        self.is_stream = not self._is_parquet and not head_of(path).startswith(ARROW_FILE)
        with self._naming_damage():
            if self._is_parquet:
                register_geometry_types(self._parquet("us").schema)
            self.int96_unit = int96_unit or (self._finest_unit() if self._is_parquet else "ns")
            self.schema = self._parquet_schema() if self._is_parquet else self._ipc()[0].schema

    def in_unit(self, int96_unit: str) -> ColumnarFile:
        return self if int96_unit == self.int96_unit else ColumnarFile(self.path, PARQUET, int96_unit)

    def block_sizes(self) -> list[int]:
        with self._naming_damage():
            if self._is_parquet:
                metadata = self._parquet(self.int96_unit).metadata
                return [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
            sizes = []
            reader, mapped = self._ipc()
            for batch in self._record_batches(reader, 0):
                sizes.append(len(batch))
                _let_go(mapped)
            return sizes

    def batches(self, start: int = 0, stop: int | None = None, block: Block = FIRST_BLOCK) -> Iterator[Batch]:
        """These rows, from a block at or before them."""
        position = block.first_row
        with self._naming_damage():
            for batch in (self._from_parquet if self._is_parquet else self._from_ipc)(block, start):
                if isinstance(batch, int):
                    position += batch
                    continue
                low, high = max(start - position, 0), len(batch) if stop is None else min(stop - position, len(batch))
                if low < high:
                    yield batch.slice(low, high - low)
                position += len(batch)
                if stop is not None and position >= stop:
                    return
        if stop is not None and position < stop:
            raise DamagedError("shorter than when it was split")

    def arrays(self, column: str) -> Iterator[Array]:
        if not self._is_parquet:
            yield from (batch.column(column) for batch in self.batches())
            return
        with self._naming_damage():
            for batch in self._parquet(self.int96_unit).iter_batches(BATCH_ROWS, columns=[column], use_threads=False):
                yield batch.column(column)

    def _from_parquet(self, block: Block, start: int) -> Iterator[Batch | int]:
        """Batches, and the counts of rows that were passed over."""
        file, position = self._parquet(self.int96_unit), block.first_row
        for number in range(block.number, file.num_row_groups):
            group = file.metadata.row_group(number)
            position += group.num_rows
            if position <= start or not group.num_rows:
                yield group.num_rows
            else:
                yield from file.iter_batches(
                    _rows_at_once(group.num_rows, group.total_byte_size), [number], use_threads=False
                )

    def _from_ipc(self, block: Block, start: int) -> Iterator[Batch | int]:
        (reader, mapped), position = self._ipc(), block.first_row
        for batch in self._record_batches(reader, block.number):
            size, skipped = len(batch), min(len(batch), max(0, start - position))
            position += size
            yield skipped
            step = _rows_at_once(size, batch.get_total_buffer_size())
            for offset in range(skipped, size, step):
                yield batch.slice(offset, step)
                _let_go(mapped)

    def _record_batches(self, reader: Any, first: int) -> Iterator[Batch]:
        if not self.is_stream:
            return map(reader.get_batch, range(first, reader.num_record_batches))
        return itertools.islice(reader, first, None)

    def _ipc(self) -> tuple[Any, mmap.mmap | None]:
        """A file is mapped, since one batch may be the whole of it."""
        open_reader = self._arrow.ipc.open_stream if self.is_stream else self._arrow.ipc.open_file
        if is_url(self.path):
            return open_reader(open_bytes(self.path)), None
        with open(self.path, "rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ)  # FUSE may refuse to share
        mapped.madvise(mmap.MADV_RANDOM if self.is_stream else mmap.MADV_NORMAL)
        return open_reader(self._arrow.py_buffer(mapped)), mapped

    def _parquet(self, unit: str) -> Any:
        return self._arrow.parquet.ParquetFile(
            open_bytes(self.path) if is_url(self.path) else self.path,
            buffer_size=CHUNK,
            pre_buffer=False,
            coerce_int96_timestamp_unit=unit,
            page_checksum_verification=True,
        )

    def _parquet_schema(self) -> Schema:
        """With the file's own metadata, which pyarrow leaves out where it finds a stored Arrow schema."""
        file = self._parquet(self.int96_unit)
        schema = file.schema_arrow
        own = {key: value for key, value in (file.metadata.metadata or {}).items() if key != b"ARROW:schema"}
        return schema.with_metadata(own | (schema.metadata or {})) if own else schema

    def _finest_unit(self) -> str:
        file, compute = self._parquet("us"), self._arrow.compute
        old = [column.path for column in file.schema if column.physical_type == "INT96"]
        if any(name not in file.schema_arrow.names for name in old):  # inside a list or a struct
            return "us"
        for batch in file.iter_batches(columns=old) if old else ():
            for column in batch.columns:
                years = compute.min_max(compute.year(column)).as_py().values()
                if any(year is not None and year not in _NANOSECOND_YEARS for year in years):
                    return "us"
        return "ns"

    @contextlib.contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except (self._arrow.ArrowException, OSError, ValueError) as error:
            if getattr(error, "errno", None):
                raise
            raise DamagedError(f"not whole {'Parquet' if self._is_parquet else 'Arrow'} ({error})") from None


def _let_go(mapped: mmap.mmap | None) -> None:
    """Pages that have been read would count as our memory."""
    if mapped:
        mapped.madvise(mmap.MADV_DONTNEED)


def _rows_at_once(rows: int, size: int) -> int:
    return max(1, min(BATCH_ROWS, BATCH_BYTES * rows // max(1, size)))


def register_geometry_types(parquet_schema: Any) -> None:
    """pyarrow reads GEOMETRY and GEOGRAPHY columns as plain bytes unless it is given a type for them.

    That is done only if the file has one, since a name can be registered once, and the user's program may want it.
    """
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
