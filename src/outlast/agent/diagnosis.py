"""The cause of an attempt that ended by itself, from its exit status and its output."""

from __future__ import annotations

import re
import signal

from ..base.records import Json
from ..base.text import printable
from .capture import Capture, line_around
from .signatures import SIGNATURES

_RECENT_LINES = 150  # an error that the task got over long ago did not end it


def describe_exit(code: int) -> str:
    """`code` is as a shell reports it: 128 + N for signal N."""
    if 128 < code < 128 + signal.SIGRTMIN:
        return f"exit {code} ({signal.Signals(code - 128).name})"
    return f"exit {code}"


def by_rule(rules: list[Json], code: int | None, capture: Capture) -> Json | None:
    """The user's first rule that applies. While the task runs, `code` is None and only `stop` rules do."""
    for rule in rules:
        if code is None and not rule.get("stop"):
            continue
        if rule.get("exit_code") not in (None, code) or (rule.get("match") and rule["match"] not in capture.matched):
            continue
        if rule.get("match"):
            why = f"its log matched the rule /{rule['match']}/"
            return {"cause": rule["cause"], "why": why, "line": printable(capture.matched[rule["match"]])}
        return {"cause": rule["cause"], "why": f"exit {code}, which a rule calls {rule['cause']}"}
    return None


def by_signature(code: int, output: bytes, has_gpus: bool) -> Json:
    text = output.decode(errors="replace")
    recent = "\n".join(text.split("\n")[-_RECENT_LINES:])
    for signature in SIGNATURES if text else ():
        searched = text if signature.cause == "node_fault" else recent
        if (has_gpus or not signature.needs_gpus) and (found := re.search(signature.pattern, searched)):
            line = printable(line_around(searched, found.start()))
            why = f"{describe_exit(code)}; {signature.meaning}"
            return {"cause": signature.cause, "why": why, "line": line, "hint": signature.hint}
    crashed = code - 128 in (signal.SIGSEGV, signal.SIGILL, signal.SIGBUS)
    return {"cause": "error", "why": describe_exit(code), "hint": "either" if crashed else None}


def shows_killed_child(output: bytes) -> bool:
    """bash reports a child that got SIGKILL like this, even when the script carries on."""
    return re.search(rb"(?m)line \d+: +\d+ Killed|^Killed$", output) is not None


def shows_slurm_oom(output: bytes) -> bool:
    return b"slurmstepd" in output and re.search(rb"(?m)^slurmstepd\S* error: .*oom[-_]kill event", output) is not None
