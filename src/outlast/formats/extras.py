"""The libraries that only some formats need."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from ..base.errors import OutlastError


class MissingExtraError(OutlastError):
    """A format's library is not installed."""


def pyarrow(extra: str = "arrow") -> Any:
    """With `compute`, `ipc` and, for the extra of that name, `parquet`."""
    modules = ("compute", "ipc", "parquet") if extra == "parquet" else ("compute", "ipc")
    for module in modules:
        _load(f"pyarrow.{module}", f"{extra.title()} needs pyarrow", extra)
    return sys.modules["pyarrow"]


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
