"""The `ssh` command, and the few lines of Python by which it carries our code to a host."""

from __future__ import annotations

import hashlib
import shlex

from ...agent.bundle import bundle
from ...protocol.plan import Site

# The user's options come first, and for ssh the first value wins.
_OPTIONS: tuple[str, ...] = ("BatchMode=yes", "ConnectTimeout=15", "ServerAliveInterval=15", "ServerAliveCountMax=4")
# What ssh_config may set for logging in by hand, and a command of ours cannot work with. Older releases know fewer.
_FOR_A_COMMAND: tuple[str, ...] = ("IgnoreUnknown=*", "RemoteCommand=none", "SessionType=default", "StdinNull=no")
_FOR_A_COMMAND += ("ForkAfterAuthentication=no", "PermitLocalCommand=no")
# It reads up to a zero byte, or to the end of a connection that is dropped before that.
_FIRST_STAGE = "import os;exec(bytes().join(iter(lambda:os.read(0,1) or bytes(1),bytes(1))))"
_SECOND_STAGE = """
import sys
if sys.version_info < (3, 9):
    sys.exit("outlast needs Python 3.9 or newer here, and found " + sys.version.split()[0])
code = b""
while len(code) < {size}:
    code += os.read(0, {size} - len(code)) or sys.exit("outlast: the connection closed")
home = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "outlast")
os.makedirs(home, 0o700, exist_ok=True)
path = os.path.join(home, "agent-{digest}.zip")
if not os.path.exists(path):
    draft = path + os.urandom(4).hex()
    with open(draft, "wb") as file:
        file.write(code)
    os.replace(draft, path)
sys.path[:1] = [path]
sys.argv[1:] = [home, "{run_id}"]
from outlast.agent.tools.{module} import main
main()
"""


def ssh_command(site: Site, host: str, remote: str | None = None, with_terminal: bool = False) -> list[str]:
    """Without `remote`, it runs the `bootstrap` that it is given on its input."""
    options = [*site.options, *(f"-o{option}" for option in _OPTIONS)]
    return _ssh(options, host, remote or _first_stage(site.python or "python3"), with_terminal)


def first_stage_command(options: list[str], host: str, python: str) -> list[str]:
    """It runs the Python program that it is given on its input, up to a zero byte."""
    return _ssh(options, host, _first_stage(python), with_terminal=False)


def _first_stage(python: str) -> str:
    return f"{python} -c {shlex.quote(_FIRST_STAGE)}"


def _ssh(options: list[str], host: str, remote: str, with_terminal: bool) -> list[str]:
    own = (f"-o{option}" for option in _FOR_A_COMMAND)
    return ["ssh", *options, *own, "-t" if with_terminal else "-T", "--", host, remote]


def bootstrap(module: str, run_id: str) -> bytes:
    """What carries our code to a host, and starts one of the agent's modules there."""
    code = bundle()
    digest = hashlib.sha256(code).hexdigest()[:16]
    return _SECOND_STAGE.format(size=len(code), digest=digest, run_id=run_id, module=module).encode() + b"\0" + code
