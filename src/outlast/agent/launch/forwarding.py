"""Gets a task's variables through a `wrap` that clears the environment, such as `apptainer exec --cleanenv`.

A shell inside such a wrap sets each one that did not arrive, so the wrap's own choices stand.
"""

from __future__ import annotations

import os
from typing import NamedTuple

from ...base.io.records import replace_file
from ...protocol.programs import GPU_VARIABLES, MARK
from .containers import ENGINES

_PRIVATE = "OUTLAST_PRIVATE"
# Its arguments are a file of more variables, the public ones, `--` and the command.
_RESTORE = rf"""
OUTLAST_CLEARED=${{{MARK}+no}} OUTLAST_V=$1; shift
[ ! -r "$OUTLAST_V" ] || while IFS= read -rd '' OUTLAST_W; do set -- "$OUTLAST_W" "$@"; done < "$OUTLAST_V"
for OUTLAST_V in ${{{_PRIVATE}-}}; do printf -v OUTLAST_V %b "${{OUTLAST_V//_/\\x}}"; set -- "$OUTLAST_V" "$@"; done
while [ "$1" != -- ]; do
  OUTLAST_V=${{1%%=*}}; [ "$OUTLAST_CLEARED" = no ] || [ -n "${{!OUTLAST_V+set}}" ] || export "$1"; shift
done
shift; unset {_PRIVATE}; exec "$@"
"""
_PREFIXES = {"apptainer": "APPTAINERENV_", "singularity": "SINGULARITYENV_"}
# Docker and its like number a container's GPUs afresh, and mount only what they are told to.
_ONLY_FOR_THE_HOST = (*GPU_VARIABLES, "OUTLAST_METRICS")


class Variables(NamedTuple):
    """Names, by how their values may travel."""

    public: list[str]  # on the command line, which anyone on the node can read
    literal: list[str]  # typed into the recipe, and so in the run folder already, or a service's key: in a file
    private: list[str]  # made from the user's environment: only ever in another variable
    folder: str  # for that file; the wrap can see it


def through(wrap: list[str], env: dict[str, str], names: Variables) -> list[str]:
    """The words to put before the task's shell. It adds to `env`."""
    programs, public = {os.path.basename(word) for word in wrap}, names.public
    if not programs.isdisjoint(ENGINES):
        public = [name for name in public if name not in _ONLY_FOR_THE_HOST]
    if hidden := _pairs(env, [*names.literal, *names.private]):
        for program in programs & _PREFIXES.keys():
            # In hexadecimal, since Apptainer runs what it is given through a shell.
            env[_PREFIXES[program] + _PRIVATE] = " ".join(f"_{pair.hex('_')}" for pair in hidden)
    file = _file_of(_pairs(env, names.literal), names.folder) if names.literal else ""
    return [*wrap, "bash", "--norc", "-c", _RESTORE, "outlast", file, *map(os.fsdecode, _pairs(env, public)), "--"]


def _pairs(env: dict[str, str], names: list[str]) -> list[bytes]:
    return [os.fsencode(f"{name}={env[name]}") for name in names]


def _file_of(pairs: list[bytes], folder: str) -> str:
    import hashlib  # few tasks need it, and every agent's start would pay

    content = b"".join(pair + b"\0" for pair in pairs)
    path = os.path.join(folder, f"env-{hashlib.sha256(content).hexdigest()[:16]}")
    if not os.path.exists(path):
        replace_file(path, content, 0o600)
    return path
