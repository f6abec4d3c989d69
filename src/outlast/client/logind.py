"""Whether systemd kills what a user leaves running at logout. A new session does not save a process from that."""

from __future__ import annotations

import getpass
import glob
import os
import re
import subprocess

_FOLDERS = ("/usr/lib/systemd", "/run/systemd", "/etc/systemd")  # the later win
_SECONDS = 5


def kills_at_logout(folders: tuple[str, ...] = _FOLDERS) -> bool:
    """logind itself knows the default that it was built with; where it does not answer, its files are read."""
    text = _ask_logind() or "\n".join(map(_read, _files(folders)))
    keys = dict(re.findall(r"(?m)^[ \t]*(Kill\w+)[ \t]*=[ \t]*(.*?)[ \t]*$", text))
    user, only = getpass.getuser(), keys.get("KillOnlyUsers", "").split()
    if user in keys.get("KillExcludeUsers", "").split():
        return False
    return user in only if only else keys.get("KillUserProcesses", "").lower() in ("yes", "true", "on", "1")


def _ask_logind() -> str:
    try:
        done = subprocess.run(["loginctl", "show-session"], capture_output=True, text=True, timeout=_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout if "KillUserProcesses" in done.stdout else ""


def _files(folders: tuple[str, ...]) -> list[str]:
    drop_ins = [path for folder in folders for path in glob.glob(f"{glob.escape(folder)}/logind.conf.d/*.conf")]
    return [*(f"{folder}/logind.conf" for folder in folders), *sorted(drop_ins, key=os.path.basename)]


def _read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""
