"""Our code as one file, for where it is not installed: on an SSH host, or inside a container."""

from __future__ import annotations

import functools
import io
import zipfile
from pathlib import Path

BUNDLED = ("agent", "base", "formats", "protocol", "provenance", "rundir", "worker")


@functools.cache
def bundle() -> bytes:
    package, buffer = Path(__file__).parent.parent, io.BytesIO()
    if package.parent.is_file():  # we run from one
        return package.parent.read_bytes()
    with zipfile.ZipFile(buffer, "w") as archive:
        modules = [path for name in BUNDLED for path in package.glob(f"{name}/**/*.py")]
        for path in sorted([package / "__init__.py", *modules]):
            name = zipfile.ZipInfo(f"outlast/{path.relative_to(package)}")
            archive.writestr(name, path.read_bytes(), zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
