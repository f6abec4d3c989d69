"""The first program on a login node. It is sent as text, so it has only the standard library.

It takes the environment of a login, unpacks outlast under the site's `dir` if that is not there yet, and starts it.
"""

import contextlib
import errno
import io
import json
import os
import shutil
import subprocess
import sys
from typing import NoReturn

_LOGIN_SECONDS = 60
_START_OF_ENVIRONMENT = b"outlast-environment\0"
_OF_ONE_SHELL = (b"_", b"PWD", b"OLDPWD", b"SHLVL")


def start(greeting: bytes, given_dir: str, releases: str, version: str, file_count: int) -> None:
    """With a `file_count`, an installation that has lost files, as to a purge of scratch, is replaced."""
    os.write(1, greeting)
    _take_the_login_environment()
    expanded = os.path.expandvars(os.path.expanduser(given_dir))
    if "$" in expanded:
        _refuse(f"`dir` is {given_dir}, but that variable is not set there. Write the path out.")
    root = os.path.realpath(os.path.join(os.path.expanduser("~"), expanded))
    code = os.path.join(root, releases, version)
    try:
        if not os.path.isdir(code) or _count_files(code) < file_count:
            _install(code)
    except OSError as error:
        remedy = "Free some space there, or give" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Give"
        _refuse(f"{root} cannot be written to ({error.strerror}). {remedy} the site another `dir`.")
    sys.path.insert(0, code)
    sys.argv[1:] = [root]


def _take_the_login_environment() -> None:
    """A command over ssh reads no profile, where clusters define `module` and put Slurm on the PATH."""
    script = r"printf 'outlast-environment\0'; env -0"
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        quiet = subprocess.DEVNULL
        login = subprocess.run(
            ["bash", "-lc", script], stdin=quiet, stdout=subprocess.PIPE, stderr=quiet, timeout=_LOGIN_SECONDS
        )
        earlier_path = os.environ.get("PATH", "").split(":")
        for entry in login.stdout.partition(_START_OF_ENVIRONMENT)[2].split(b"\0"):
            name, _, value = entry.partition(b"=")
            if name and name not in _OF_ONE_SHELL:
                os.environb[name] = value
        # Debian's profile starts the PATH afresh, and so drops what sshd was told to put on it.
        path = os.environ.get("PATH", "").split(":")
        os.environ["PATH"] = ":".join([*(each for each in earlier_path if each and each not in path), *path])


def _count_files(folder: str) -> int:
    return sum(len(files) for top, _, files in os.walk(folder) if not top.endswith("__pycache__"))


def _install(code: str) -> None:
    import zipfile

    draft = f"{code}.{os.urandom(4).hex()}"
    umask = os.umask(0o077)
    try:
        os.makedirs(draft)
        _tell(t="code_wanted")
        with (
            open(0, "rb", closefd=False) as stream,
            zipfile.ZipFile(io.BytesIO(stream.read(int(stream.readline())))) as archive,
        ):
            archive.extractall(draft)
        if _count_files(code) >= _count_files(draft):  # another command was first
            return
        shutil.rmtree(code, ignore_errors=True)
        try:
            os.rename(draft, code)
        except OSError:
            if not os.path.isdir(code):
                raise
    finally:
        os.umask(umask)
        shutil.rmtree(draft, ignore_errors=True)


def _refuse(problem: str) -> NoReturn:
    _tell(t="failed", problems=[problem], code=2)
    sys.exit()


def _tell(**message: object) -> None:
    os.write(1, json.dumps({**message, "size": 0}).encode() + b"\n")
