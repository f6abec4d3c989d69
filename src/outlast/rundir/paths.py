"""An agent's folder. Every file in it has one writer and only grows, which is what lets it be mirrored over SSH."""

from __future__ import annotations

import os

_MOST_CONSOLE_BYTES = 1 << 20
STARTS_AGAIN = "outlast: the job has been requeued, and starts again"
CODE = "code-"  # and a digest, in place of an attempt's name, for the upload with frozen code
UPLOAD, UPLOAD_REQUEST, UPLOAD_DATA, UPLOAD_END = ".parcel", "request", "data.tar", "end"


class AgentFolder:
    """The paths in one agent's folder."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.name = os.path.basename(path)
        self.outbox = os.path.join(path, "outbox")
        self.claim = os.path.join(path, "claim")
        self.console = os.path.join(path, "console.log")
        self.packed_log = os.path.join(path, "short-tasks.log")

    def inbox(self, lease: int) -> str:
        return os.path.join(self.path, f"inbox.{lease}")

    def latest_inbox(self) -> int:
        """The highest lease that has an inbox here, or 0."""
        try:
            names = os.listdir(self.path)
        except OSError:
            return 0
        return max((int(name.removeprefix("inbox.")) for name in names if name.startswith("inbox.")), default=0)

    def console_text(self) -> bytes:
        """What the agent, and the scheduler around it, printed. Of a job that was requeued, only its latest start."""
        try:
            with open(self.console, "rb") as file:
                return file.read(_MOST_CONSOLE_BYTES).rpartition(STARTS_AGAIN.encode())[2]
        except OSError:
            return b""

    def log(self, attempt: str) -> str:
        return os.path.join(self.path, f"{attempt}.log")

    def hang_report(self, attempt: str) -> str:
        return os.path.join(self.path, f"{attempt}.hang.txt")

    def output(self, attempt: str) -> str:
        """A finished output, waiting for the coordinator to accept its attempt and publish it."""
        return os.path.join(self.path, "out", attempt)

    def rejects(self, attempt: str) -> str:
        """The rows that a `map` has rejected. They stay here."""
        return self.output(f"{attempt}.rejects")

    @property
    def work(self) -> str:
        """Files that tasks are still writing. Not mirrored."""
        return os.path.join(self.path, "work")

    def upload(self, attempt: str) -> str:
        """A folder that an attempt on an SSH host makes, to be sent its shard there."""
        return os.path.join(self.work, attempt + UPLOAD)


def attempt_name(task: int, number: int) -> str:
    return f"{task}.{number}"


def scratch_folder(run_id: str, agent: str) -> str:
    parent = os.environ.get("TMPDIR", "")
    return os.path.join(parent if os.path.isdir(parent) else "/tmp", f"outlast-{run_id}-{agent}")
