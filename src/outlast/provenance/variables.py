"""Which environment variables a result depends on."""

from __future__ import annotations

import re
import zlib
from collections.abc import Mapping

_SET_BY_US = re.compile(
    r"(OUTLAST|PET)_\w+|PWD|(CUDA|ROCR|HIP)_VISIBLE_DEVICES|ZE_AFFINITY_MASK|(OMP|MKL|OPENBLAS)_NUM_THREADS"
    r"|MASTER_(ADDR|PORT)|(NODE_|LOCAL_)?RANK|(LOCAL_)?WORLD_SIZE|NNODES"
)
_SET_BY_SLURM = re.compile(r"SLURMD?_\w+|TMPDIR|HOSTNAME")
# These say only where or when a task runs, so they differ between logins, jobs and nodes.
_INCIDENTAL = re.compile(
    r"(SLURM|SLURMD|SBATCH|SRUN|SALLOC|SSH|XDG|CONDA|BASH|LC|LMOD|DBUS|PMI|PMIX|OMPI_COMM|TMUX)(_\w*)?"
    r"|(LD_LIBRARY_|LIBRARY_|PYTHON|MAN|MODULE|C)?PATH|(OLD)?PWD|HOME|USER|LOGNAME|HOST(NAME)?|TMP(DIR)?|TEMP"
    r"|VIRTUAL_ENV|DISPLAY|TERM|COLUMNS|LINES|SHELL|SHLVL|LANG|PS[1-4]|STY|KRB5CCNAME|LOADEDMODULES|_\w*"
    r"|RANDOM|SECONDS|LINENO|E?UID|PPID|IFS|(?i:(https?|all|no)_proxy)"
)
_NAME = r"([A-Za-z_]\w*)"
_READ_BY_PYTHON = re.compile(
    rf"""\b(?:environb?\s*\[|(?:environb?\.(?:get|pop|setdefault)|getenvb?)\s*\((?:\s*key\s*=)?)\s*b?\\?["']{_NAME}\\?["']"""
    rf"""|["']{_NAME}["']\s+(?:not\s+)?in\s+(?:\w+\.)?environ\b"""
    rf"""|\$\{{(?:oc\.)?env:\s*["']?{_NAME}"""  # in the settings of OmegaConf and Hydra
)
_READ_OR_SET_BY_SHELL = re.compile(rf"\$\{{?[#!]?{_NAME}|\bprintenv\s+{_NAME}|(?<![\w$-]){_NAME}=(\S*)|\bfor\s+{_NAME}")
_ARITHMETIC = re.compile(r"\(\(([^()]*)")


def is_incidental(name: str) -> bool:
    return bool(_INCIDENTAL.fullmatch(name) or _SET_BY_US.fullmatch(name))


def is_set_for_tasks(name: str, in_a_job: bool) -> bool:
    """Whether a task may have it, though the command that starts the run has not."""
    return bool(_SET_BY_US.fullmatch(name) or (in_a_job and _SET_BY_SLURM.fullmatch(name)))


def read_by_python(text: str) -> list[str]:
    """Those that are read by a literal name."""
    return list(dict.fromkeys("".join(groups) for groups in _READ_BY_PYTHON.findall(text))) if "env" in text else []


def read_by_shell(text: str) -> list[str]:
    """A variable that the script sets before it reads it is the script's own."""
    is_read_first: dict[str, bool] = {}
    text = _ARITHMETIC.sub(lambda found: re.sub(rf"(?<![\w${{]){_NAME}\b(?!=)", r"$\1", found[0]), text)
    for read, printed, assigned, value, counter in _READ_OR_SET_BY_SHELL.findall(text):
        for name in filter(None, (read, printed, *re.findall(rf"\$\{{?{_NAME}", value))):
            is_read_first.setdefault(name, True)
        is_read_first.setdefault(assigned or counter, False)
    return [name for name, is_read in is_read_first.items() if is_read]


def key_of(name: str) -> str:
    """What stands for a variable's name among the `digests`."""
    return f"{zlib.crc32(name.encode(errors='surrogateescape')):08x}"


def digests(environment: Mapping[str, str], salt: bytes) -> dict[str, str]:
    """Of every variable that may count, since which ones do is known only once the tasks' files have been read."""
    import hashlib

    return {
        key_of(name): hashlib.blake2s(f"{name}={value}".encode(errors="surrogateescape"), key=salt).hexdigest()[:8]
        for name, value in environment.items()
        if not is_incidental(name)
    }
