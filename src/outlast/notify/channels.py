"""The two ways to tell a user. Each returns why it failed, or None."""

from __future__ import annotations

import os
import subprocess
import tempfile
import time
from typing import NamedTuple

from ..base.process import ownership, procs
from ..base.taskid import substitute, variables_in
from ..base.text import last_lines
from ..protocol.notices import Occasion
from ..protocol.programs import MARK, PEER, RUN_SCRIPT, SCRIPT

PAUSES = (1.0, 4.0, 10.0)  # between tries of a service
LAST_BYTES = 4096


class Text(NamedTuple):
    """What is told."""

    occasion: Occasion
    name: str
    message: str
    status: str  # as JSON


def run_command(command: str, folder: str, text: Text) -> str | None:
    """Once only, since a command that fails may have done its work."""
    env = {name: value for name, value in os.environ.items() if name not in (MARK, PEER)}
    env |= {"OUTLAST_EVENT": text.occasion.value, "OUTLAST_MESSAGE": text.message, "PWD": folder, SCRIPT: command}
    argv, status = ["bash", "--norc", "-eo", "pipefail", "-c", RUN_SCRIPT], text.status.encode() + b"\n"
    with tempfile.TemporaryFile() as output:  # and not a pipe, which what it leaves running would hold open
        code = subprocess.run(argv, input=status, stdout=output, stderr=output, cwd=folder, env=env).returncode
        output.seek(max(0, output.tell() - LAST_BYTES))
        return ": ".join([f"exit {code}", *last_lines(output.read(), 1)]) if code else None


def kill_commands() -> None:
    def descendants() -> list[procs.Process]:
        children = procs.children_by_parent(procs.all_pids())
        return [process for root in children.get(os.getpid(), []) for process in procs.subtree(root, children)]

    ownership.kill_until_gone(descendants)


def shown(url: str) -> str:
    """A URL holds a secret, unless it is only a variable's name."""
    return url if "://" not in url and url.startswith("$") else url.partition("://")[0] + "://..."


def send_to(url: str, text: Text) -> str | None:
    import apprise

    if unset := [name for name in variables_in(url) if not os.environ.get(name)]:
        return f"${unset[0]} is not set"
    service = apprise.Apprise()
    if not service.add(substitute(url, os.environ)):
        return "it is not a URL that Apprise knows"
    title = f"outlast: {text.name}: {text.occasion}"
    for pause in (*PAUSES, None):
        if service.notify(text.message, title, body_format=apprise.NotifyFormat.TEXT):
            return None
        time.sleep(pause or 0)
    return "the service could not be reached, or refused it"
