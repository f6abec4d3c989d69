"""How the rows that a `map`'s function returns get from its process to the worker.

They are copied at once, so the function may reuse its buffers, and are encoded while it works on the next batch. The
worker cannot import the user's classes, so values of those are turned into Python's own, or NumPy's.
"""

from __future__ import annotations

import datetime
import enum
import os
import pickle
import sys
from collections.abc import Mapping
from typing import Any, BinaryIO

from .json_rows import JsonNumber, LongFloat

# Whose values, and the functions that rebuild them, the worker can import.
_KNOWN_PACKAGES = frozenset(
    ("builtins", "copyreg", "datetime", "dateutil", "decimal", "numpy", "outlast", "pandas", "pytz", "uuid", "zoneinfo")
)
_PLAIN: tuple[Any, ...] = (int, float, bytes, list, tuple)
_ARRAY_KINDS = "biufMm"  # of NumPy: booleans, numbers and times
_TIME_FIELDS = ("year", "month", "day", "hour", "minute", "second", "microsecond")


def dump(rows: list[Any], file: BinaryIO) -> None:
    """Raises TypeError for a value that no output can hold."""
    _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(rows)


def load(data: bytes) -> list[Any]:
    rows: list[Any] = pickle.loads(data)
    return rows


class _Pickler(pickle.Pickler):
    """Python's plain values and containers never reach `reducer_override`, so they cost no call."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is getattr(sys.modules.get("numpy"), "ndarray", None):
            if (dtype := value.dtype).kind in _ARRAY_KINDS and dtype.isnative and value.ndim:
                has_a_buffer = value.flags.c_contiguous and dtype.kind not in "Mm"  # which saves a copy
                return _array, (pickle.PickleBuffer(value) if has_a_buffer else value.tobytes(), dtype, value.shape)
        elif hasattr(value, "__qualname__") and _package_of(value) in _KNOWN_PACKAGES:
            return NotImplemented  # a class or a function, which goes by its name
        simpler = _simpler(value)
        return NotImplemented if simpler is value else (_itself, (simpler,))


def _array(data: bytes, dtype: Any, shape: tuple[int, ...]) -> Any:
    import numpy

    return numpy.frombuffer(data, dtype).reshape(shape)


def _itself(value: object) -> object:
    return value


def _package_of(named: Any) -> str:
    module = named.__module__ or named.__self__.__module__  # a built-in class method has none
    return str(module).partition(".")[0]


def _simpler(value: Any) -> object:
    """The value itself, if the worker can take it as it is."""
    if isinstance(value, LongFloat):
        return JsonNumber(value.text)
    if isinstance(value, enum.Enum):
        return value.value
    if type(value).__name__ in ("NAType", "NaTType", "MaskedConstant"):  # the missing values of pandas and NumPy
        return None
    if hasattr(value, "__array__") and hasattr(value, "dtype") and not isinstance(value, type):
        return _simpler_array(value)
    if isinstance(value, datetime.datetime):
        return _simpler_time(value)
    if isinstance(value, (Mapping, os.PathLike)):
        return dict(value) if isinstance(value, Mapping) else os.fspath(value)
    return _without_its_class(value)


def _without_its_class(value: Any) -> object:
    if isinstance(value, str):
        return "".join(value)
    if plain := next((each for each in _PLAIN if isinstance(value, each)), None):
        return plain(value)
    if _package_of(type(value)) in _KNOWN_PACKAGES and not callable(value) and not hasattr(value, "columns"):
        return value
    if hasattr(value, "tolist") or hasattr(value, "isoformat"):
        return value.tolist() if hasattr(value, "tolist") else value.isoformat()
    raise TypeError(f"a row holds {type(value).__name__}, which cannot be written. Convert it")


def _simpler_time(value: datetime.datetime) -> object:
    zone = value.tzinfo
    if zone is not None and _package_of(type(zone)) not in _KNOWN_PACKAGES:
        zone = datetime.timezone(value.utcoffset() or datetime.timedelta())
    if zone is value.tzinfo and _package_of(type(value)) in _KNOWN_PACKAGES:
        return value
    return datetime.datetime.min.replace(**{name: getattr(value, name) for name in _TIME_FIELDS}, tzinfo=zone)


def _simpler_array(value: Any) -> object:
    """Of NumPy, PyTorch, JAX and the like. A float that NumPy lacks, such as bfloat16, becomes float32."""
    is_small_float = any(name in str(value.dtype) for name in ("bfloat16", "float8"))
    try:
        import numpy
    except ImportError:  # which PyTorch can do without
        return value.tolist()
    if hasattr(value, "detach"):
        tensor = value.detach().cpu()
        return (tensor.float() if is_small_float else tensor).numpy()
    if isinstance(value, numpy.generic) and value.dtype.kind in _ARRAY_KINDS and not is_small_float:
        return value
    if isinstance(value, numpy.ma.MaskedArray) or type(value).__module__.startswith("cupy"):
        return value.get() if hasattr(value, "get") else value.tolist()
    array = numpy.asarray(value, "float32" if is_small_float else None)
    if array.dtype.kind not in _ARRAY_KINDS:
        return array.tolist()
    array = array.astype(array.dtype.newbyteorder("="))
    return array if array.ndim else array[()]
