"""The libraries that only some formats need."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

from ..base.errors import OutlastError

_OLDEST_PYARROW = 15  # the first that verifies Parquet's checksums


class MissingExtraError(OutlastError):
    """A format's library is not installed."""


@functools.cache
def pyarrow(kind: str = "arrow") -> Any:
    """With `compute`, `ipc` and, for that kind of file, `parquet`."""
    modules = ("compute", "ipc", "parquet") if kind == "parquet" else ("compute", "ipc")
    for module in modules:
        _load(f"pyarrow.{module}", f"{kind.title()} needs pyarrow", "arrow")
    arrow = sys.modules["pyarrow"]
    if int(arrow.__version__.partition(".")[0]) < _OLDEST_PYARROW:
        raise MissingExtraError(
            f"{kind.title()} needs pyarrow {_OLDEST_PYARROW} or newer, and {sys.executable} has "
            f"{arrow.__version__}. Upgrade it: pip install --upgrade pyarrow."
        )
    return arrow


def zstd() -> Any:
    module = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    return _load(module, "Zstandard needs backports.zstd", "zstd")


def _load(module: str, need: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise MissingExtraError(
            f"{need}, which {sys.executable} lacks. Install the `{extra}` extra: pip install 'outlast[{extra}]'."
        ) from None
