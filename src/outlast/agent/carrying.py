"""Gets a task's variables through a `wrap` that clears the environment, such as `apptainer exec --cleanenv`.

A shell inside the wrap sets each one that did not arrive, so the wrap's own choices stand. The values reach that shell
as its arguments. Anyone on the node can read those, so a value that came from the user's environment never does.
"""

from __future__ import annotations

import os

from ..protocol.programs import GPU_VARIABLES

_PRIVATE = "OUTLAST_PRIVATE"
_RESTORE = rf"""
for OUTLAST_V in ${{{_PRIVATE}-}}; do printf -v OUTLAST_V %b "${{OUTLAST_V//_/\\x}}"; set -- "$OUTLAST_V" "$@"; done
while [ "$1" != -- ]; do OUTLAST_V=${{1%%=*}}; [ -n "${{!OUTLAST_V+set}}" ] || export "$1"; shift; done
shift; unset {_PRIVATE}; exec "$@"
"""
_PREFIXES = {"apptainer": "APPTAINERENV_", "singularity": "SINGULARITYENV_"}
# These number a container's GPUs afresh, and mount only what they are told to.
_ISOLATING = ("docker", "podman", "nerdctl")
_ONLY_FOR_THE_HOST = (*GPU_VARIABLES, "OUTLAST_METRICS")


def through(wrap: list[str], env: dict[str, str], public: list[str], private: list[str]) -> list[str]:
    """The words to put before the task's shell. It adds to `env`."""
    programs = {os.path.basename(word) for word in wrap}
    if not programs.isdisjoint(_ISOLATING):
        public = [name for name in public if name not in _ONLY_FOR_THE_HOST]
    for program in programs & _PREFIXES.keys() if private else ():
        # In hexadecimal, since Apptainer runs what it is given through a shell.
        pairs = (os.fsencode(f"{name}={env[name]}") for name in private)
        env[_PREFIXES[program] + _PRIVATE] = " ".join(f"_{pair.hex('_')}" for pair in pairs)
    return [*wrap, "bash", "--norc", "-c", _RESTORE, "outlast", *(f"{name}={env[name]}" for name in public), "--"]
