"""Our code as one file, for where it is not installed: on an SSH host, or inside a container."""

from __future__ import annotations

import functools
import io
from pathlib import Path

BUNDLED = ("agent", "base", "formats", "protocol", "provenance", "rundir", "worker")
PACKAGE = Path(__file__).parent.parent


def is_bundled() -> bool:
    """Whether we run from a bundle."""
    return PACKAGE.parent.is_file()


def modules() -> list[Path]:
    return sorted([PACKAGE / "__init__.py", *(path for name in BUNDLED for path in PACKAGE.glob(f"{name}/**/*.py"))])


@functools.cache
def bundle() -> bytes:
    import zipfile  # slow to load, and most agents never need it

    if is_bundled():
        return PACKAGE.parent.read_bytes()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in modules():
            name = zipfile.ZipInfo(str(path.relative_to(PACKAGE.parent)))
            archive.writestr(name, path.read_bytes(), zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
