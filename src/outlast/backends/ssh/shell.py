"""`outlast shell` on an SSH host. One connection carries over what it needs, and a second is the user's."""

from __future__ import annotations

import io
import json
import os
import subprocess
import tarfile

from ...agent.tools.shell_upload import STARTS_WITH
from ...base.errors import OutlastError
from ...base.text import last_lines
from ...protocol.messages import PASSED_ENV
from ...protocol.plan import Site
from ...rundir.folder import RunFolder
from ...rundir.paths import CODE
from .command import bootstrap, ssh_command


def shell_command(
    site: Site, host: str, run: RunFolder, folder: str, code: str | None, with_terminal: bool
) -> list[str]:
    """Sends the folder, the code and `pass_env` to the host, and returns the command that opens the shell there."""
    upload = io.BytesIO()
    with tarfile.open(fileobj=upload, mode="w") as archive:
        archive.add(folder, ".")
        if code:
            archive.add(run.code(code), os.path.join("work", CODE + code))
        values = json.dumps({name: os.environ[name] for name in site.pass_env if name in os.environ}).encode()
        entry = tarfile.TarInfo(PASSED_ENV)
        entry.size, entry.mode = len(values), 0o600
        archive.addfile(entry, io.BytesIO(values))
    sent = bootstrap("shell_upload", run.id) + upload.getvalue()
    answer = subprocess.run(ssh_command(site, host), input=sent, capture_output=True, cwd=site.folder)
    _, found, remote = answer.stdout.decode(errors="replace").rpartition(STARTS_WITH)
    if not found:
        said = " ".join(last_lines(answer.stderr, 1))
        raise OutlastError(f"{host} cannot be used ({said}). Check it with `outlast doctor`.")
    return ssh_command(site, host, remote.partition("\n")[0], with_terminal)
