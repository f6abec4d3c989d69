"""This release of outlast and the libraries that it needs, as one archive for a login node."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import io
import os

from ..base.io.channel import GREETING
from ..rundir.project_copy import NOTES

# Each of these works without its compiled parts, which would not suit another system.
_PACKAGES = ("outlast", "click", "cloudpickle", "jinja2", "markupsafe", "rich", "yaml")
_NOT_SENT = (".pyc", ".pyi", ".so", ".c")
# Any Python can read this, so that an old one gets to say what is wrong.
_PROGRAM = """
import sys
sys.path = [each for each in sys.path if each]
if sys.version_info < (3, 10):
    sys.exit("{too_old}" + sys.version.split()[0])
exec({source!a})
start(*{arguments!a})
from outlast.cli.served import main
main()
"""
TOO_OLD = "outlast: this Python is "


def first_program(folder: str, is_checked: bool) -> bytes:
    """What starts outlast there, with the site's `dir`. `is_checked` has it look for lost files first."""
    with open(os.path.join(os.path.dirname(__file__), "host", "bootstrap.py")) as file:
        source = file.read()
    arguments = (GREETING, folder, os.path.join(NOTES, "releases"), _version(), len(_files()) if is_checked else 0)
    return _PROGRAM.format(too_old=TOO_OLD, source=source, arguments=arguments).encode() + b"\0"


def archive() -> bytes:
    import zipfile

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as packed:
        for name, content in _files().items():
            packed.writestr(name, content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


@functools.cache
def _version() -> str:
    digest = hashlib.sha256()
    for name, content in _files().items():
        digest.update(b"%b\0%d\0%b" % (name.encode(), len(content), content))
    return digest.hexdigest()[:16]


@functools.cache
def _files() -> dict[str, bytes]:
    files = {}
    for package in _PACKAGES:
        spec = importlib.util.find_spec(package)
        assert spec and spec.origin
        folder = os.path.dirname(spec.origin)
        for top, folders, names in os.walk(folder):
            folders[:] = sorted(name for name in folders if name != "__pycache__")
            for name in sorted(name for name in names if not name.endswith(_NOT_SENT)):
                with open(os.path.join(top, name), "rb") as file:
                    files[os.path.join(package + top.removeprefix(folder), name)] = file.read()
    return files
