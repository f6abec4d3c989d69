"""The user's `ssh` with the user's configuration, and one login for many commands."""

from __future__ import annotations

import hashlib
import os
import signal
import stat
import subprocess
import tempfile

from ..base.errors import OutlastError
from ..base.text import last_lines

_SHARED_FOR = "1h"  # after the last command
_UNLESS_SET = {"ConnectTimeout": ("none", "15"), "ServerAliveInterval": ("0", "10")}  # ssh's default, and ours
_EXIT_SECONDS = 2.0


def can_ask() -> bool:
    """Whether ssh can show the user a prompt, and get an answer."""
    for fd in (0, 2):
        try:
            return os.tcgetpgrp(fd) == os.getpgrp()
        except OSError:
            continue
    return False


def login_options(host: str, avoids_users_master: bool) -> list[str]:
    """Only for what the user's configuration leaves open."""
    said = _run(["ssh", "-G", "--", host])
    config = dict(line.partition(" ")[::2] for line in said.splitlines())
    options = [f"{key}={ours}" for key, (unset, ours) in _UNLESS_SET.items() if config.get(key.lower(), unset) == unset]
    if not can_ask() and os.environ.get("SSH_ASKPASS_REQUIRE") not in ("force", "prefer"):
        options.append("BatchMode=yes")
    if avoids_users_master or not _shares_by_itself(config):
        socket = os.path.join(_private_folder(), hashlib.sha256(said.encode()).hexdigest()[:16])
        lasts = _SHARED_FOR if config.get("controlpersist", "no") == "no" else config["controlpersist"]
        options += ["ControlMaster=auto", f'ControlPath="{socket}"', f"ControlPersist={lasts}"]
        options.append("ClearAllForwardings=yes")  # or it would keep the ports that the user's own ssh wants
    return [f"-o{option}" for option in options]


def _shares_by_itself(config: dict[str, str]) -> bool:
    path = config.get("controlpath", "none")
    keeps_a_master = config.get("controlmaster") in ("auto", "autoask") and config.get("controlpersist", "no") != "no"
    return path != "none" and (keeps_a_master or (os.path.exists(path) and config.get("controlmaster") != "true"))


def _private_folder() -> str:
    """Its path is short, as a socket's must be."""
    folder = os.path.join(os.environ.get("XDG_RUNTIME_DIR") or "/tmp", f"outlast-ssh-{os.getuid()}")
    os.makedirs(folder, 0o700, exist_ok=True)
    status = os.lstat(folder)
    if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode) or status.st_mode & 0o077:
        raise OutlastError(f"{folder} is not private, so it cannot hold a shared ssh connection. Remove it.")
    return folder


def _run(argv: list[str]) -> str:
    try:
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True)
    except FileNotFoundError:
        raise OutlastError("There is no `ssh` on the PATH. Install OpenSSH's client.") from None
    if done.returncode:
        raise OutlastError(f"ssh refuses its configuration: {' '.join(last_lines(done.stderr, 2))}")
    return done.stdout.decode(errors="replace")


class Ssh:
    """One running `ssh`. Ctrl-C does not reach it, since that is to be passed on over it."""

    def __init__(self, argv: list[str], cwd: str | None = None) -> None:
        # Not a pipe, which a jump host's ssh would keep open.
        self._errors = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self.read_fd, its_output = os.pipe()
        its_input, self.write_fd = os.pipe()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            # In a session of its own, even a jump host's ssh finds no terminal to wait at.
            self._process = subprocess.Popen(
                argv, stdin=its_input, stdout=its_output, stderr=self._errors, cwd=cwd, start_new_session=not can_ask()
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.close(its_input)
            os.close(its_output)
        self.said, self.exit_code = b"", 0  # once it is closed

    def errors(self, offset: int = 0) -> bytes:
        return os.pread(self._errors.fileno(), 1 << 20, offset)

    def close(self, may_wait: bool = True) -> None:
        if self._errors.closed:
            return
        os.close(self.write_fd)
        try:
            self._process.wait(_EXIT_SECONDS if may_wait else 0)
        except subprocess.TimeoutExpired:
            self._process.terminate()  # which lets it put the terminal back, if it is at a prompt
            self._process.wait()
        self.said, self.exit_code = self.errors(), self._process.returncode
        self._errors.close()
