"""The cause of an attempt that ended by itself, from its exit status and its output."""

from __future__ import annotations

import os
import re
import signal

from ...base.process.signals import SIGNALLED, signal_name
from ...base.text import printable
from ...protocol.causes import Cause, Hint, Reason
from ...protocol.outcomes import Diagnosis
from ...protocol.plan import Flaky, Rule
from ..attempts.match_lines import line_around
from ..schedulers.registry import STEP_COMMANDS
from ..signatures import CHANGED, DISK_FULL, GONE, GPU_MEMORY_ERRORS, SIGNATURES, Signature

# With these in its output, even a success has to be judged.
WORDS_TO_JUDGE = re.compile(
    "|".join(["Killed", "kill event", "memory limit", *(f"{each}: " for each in STEP_COMMANDS)]).encode()
)
_LAST_WORDS = 5  # lines
_FILESYSTEM_FAULT = re.compile(rb"Read-only file system|Input/output error")
_RECENT_LINES = 150  # an error that the task got over long ago did not end it
_REASONS = {DISK_FULL: Reason.DISK_FULL, CHANGED: Reason.INPUT_CHANGED, GONE: Reason.INPUT_CHANGED}


def describe_exit(code: int) -> str:
    if code < SIGNALLED + signal.SIGRTMIN and (name := signal_name(code - SIGNALLED)):
        return f"exit {code} ({name})"
    return f"exit {code}"


def by_rule(rules: list[Rule], code: int | None, matched: dict[str, str]) -> Diagnosis | None:
    """The user's first rule that applies. While the task runs, `code` is None and only `stop` rules do."""
    for rule in rules:
        if code is None and not rule.get("stop"):
            continue
        if rule.get("exit_code") not in (None, code):
            continue
        cause, pattern = Cause(rule["cause"]), rule.get("match")
        if not pattern:
            return Diagnosis(cause, f"exit {code}, which a rule calls {cause}")
        if pattern in matched:
            return _from_line(cause, f"its log matched the rule /{pattern}/", matched[pattern])
    return None


def blames_folder(output: bytes, folder: str) -> bool:
    """Whether its last words are of a failing filesystem under `folder`: a fault may be too brief for us to meet."""
    last_lines = output.splitlines()[-_LAST_WORDS:]
    return any(os.fsencode(folder) in line and _FILESYSTEM_FAULT.search(line) for line in last_lines)


def by_signature(code: int, output: bytes, has_gpus: bool, flaky: Flaky | None = None) -> Diagnosis:
    text = output.decode(errors="replace")
    recent = "\n".join(text.split("\n")[-_RECENT_LINES:])
    own = flaky["signatures"] if flaky else []
    for signature in (*SIGNATURES, *(Signature(text, Cause.ERROR, meaning, Hint(hint)) for text, meaning, hint in own)):
        if not text or signature.needs_gpus not in (None, has_gpus):
            continue
        searched = text if signature.cause is Cause.NODE_FAULT or flaky else recent
        if found := re.search(signature.pattern, searched):
            why = f"{describe_exit(code)}; {signature.meaning}"
            return _from_line(signature.cause, why, line_around(searched, found.start()), signature.hint)
    crashed = code - SIGNALLED in (signal.SIGSEGV, signal.SIGILL, signal.SIGBUS)
    return Diagnosis(Cause.ERROR, describe_exit(code), hint=Hint.EITHER if crashed else None)


def _from_line(cause: Cause, why: str, line: str, hint: Hint | None = None) -> Diagnosis:
    reason = next((reason for text, reason in _REASONS.items() if text in line), None)
    return Diagnosis(cause, why, reason, printable(line), hint)


def shows_full_gpu(output: bytes) -> bool:
    return re.search(GPU_MEMORY_ERRORS.encode(), b"\n".join(output.split(b"\n")[-_RECENT_LINES:])) is not None


def shows_killed_child(output: bytes) -> bool:
    """bash reports a child that got SIGKILL like this, even when the script carries on."""
    return re.search(rb"(?m)line \d+: +\d+ Killed|^Killed$", output) is not None
