"""The variables that a batch script takes from its caller, as in `LR=0.1 sbatch job.sh`.

Under sbatch each call is new work. Here it would find the run of the last call done, and succeed without running.
"""

from __future__ import annotations

import re
import zlib
from collections.abc import Mapping

# These differ from one login to the next, or are secrets.
_NO_PARAMETER = re.compile(
    r"(SLURM|SBATCH|OUTLAST|SSH|XDG|CONDA|LC|BASH|CUDA)\w*|\w*(PATH|TOKEN|KEY|SECRET|PASS|PROXY)\w*"
    r"|(OLD)?PWD|HOST(NAME)?|TMP(DIR)?|VIRTUAL_ENV|DISPLAY|TERM|SHLVL|LANG|_",
    re.I,
)
_CHECK_BITS = 0xFFFF  # enough to see a change, and too few to tell the value


def checks_of(script: str, environment: Mapping[str, str]) -> dict[str, int]:
    """A short checksum of the value of each such variable. One that the script sets before it reads it is its own."""
    is_read_first: dict[str, bool] = {}
    for line in (line for line in script.split("\n") if not line.lstrip().startswith("#")):
        for name in re.findall(r"\$\{?([A-Za-z_]\w*)", line):
            is_read_first.setdefault(name, True)
        for name in re.findall(r"(?<![\w$-])([A-Za-z_]\w*)=", line):
            is_read_first.setdefault(name, False)
    names = (name for name, is_read in is_read_first.items() if is_read and not _NO_PARAMETER.fullmatch(name))
    return {name: zlib.crc32(environment.get(name, "").encode(errors="replace")) & _CHECK_BITS for name in names}


def changed(before: Mapping[str, int], now: Mapping[str, int]) -> list[str]:
    return [name for name in now if before.get(name, now[name]) != now[name]]
