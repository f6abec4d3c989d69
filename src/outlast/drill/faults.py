"""The faults that a drill knows, and its verdict on each."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import NamedTuple

from ..base.errors import OutlastError, did_you_mean
from ..base.io.records import Json
from ..formats.text.textfile import read_text, shown
from ..protocol.causes import Cause, FaultKind

# The faults that need no privileges, each with the causes that count as the right diagnosis.
CAUSES: dict[FaultKind, tuple[Cause, ...]] = {
    FaultKind.KILL_TASK: (Cause.ERROR, Cause.TRANSIENT),
    FaultKind.HANG_TASK: (Cause.HANG,),
    FaultKind.KILL_AGENT: (Cause.NODE_LOST,),
    FaultKind.KILL_COORDINATOR: (),
    FaultKind.LOSE_NODE: (Cause.NODE_LOST,),
    FaultKind.BAD_NODE: (Cause.NODE_FAULT,),
    FaultKind.PREEMPT: (Cause.PREEMPTED,),
}
_PRIVILEGED_CAUSES: dict[FaultKind, tuple[Cause, ...]] = {
    FaultKind.DCGM: (Cause.NODE_FAULT,),
    FaultKind.COMMAND: (Cause.NODE_LOST, Cause.NODE_FAULT, Cause.PREEMPTED, Cause.HANG, Cause.TRANSIENT),
}

CLEARING = (
    "Injected errors stay in DCGM's cache, and can affect the node's next user. To clear them, have root restart the "
    "host engine on that node (systemctl restart nvidia-dcgm). Injecting 0 does not clear an Xid."
)


class Settings(NamedTuple):
    """The user's `--ready`, `--expect`, `--timeout`, `--node` and `--gpu`."""

    ready: str | None
    expect: str | None
    timeout: float
    node: str | None = None
    gpu: str | None = None  # by the node's own number


class DcgmError(NamedTuple):
    """A value to inject into a DCGM field, and the line that a job's log should then show."""

    field: int
    value: int
    message: str


BUILT_IN = {
    "XID": DcgmError(230, 48, "XID error 48 detected"),
    "ECC": DcgmError(319, 48, "A double-bit ECC error has violated policy manager values"),
    "NVLink": DcgmError(409, 100, "NVLink Counter 409 has violated policy manager values"),
    "PCIReplay": DcgmError(202, 10, "A PCIe replay event has violated policy manager values"),
    "thermal": DcgmError(150, 200, "The maximum thermal limit has violated policy manager values"),
}


class Fault(NamedTuple):
    """One fault to drill, under the name that the user gave it."""

    name: str
    kind: FaultKind
    dcgm: DcgmError | None = None
    command: str = ""

    @property
    def causes(self) -> tuple[Cause, ...]:
        return (CAUSES | _PRIVILEGED_CAUSES)[self.kind]

    @property
    def stops_the_task(self) -> bool:
        """All do but the death of the coordinator, which the task should not even notice."""
        return bool(self.causes)


@dataclass
class DrillVerdict:
    """How the workload fared with one fault. These fields are in `drill --json`."""

    fault: str
    passed: bool = False
    injected: bool = False
    detected: bool = False
    cause: str | None = None
    recovered: bool | None = False  # None where nothing had to recover
    detect_seconds: float | None = None
    recover_seconds: float | None = None
    why: str = ""
    evidence: list[str] = field(default_factory=list)
    dir: str | None = None

    def fail_for_leftovers(self, left: str) -> None:
        """A drill that leaves something running has not passed, however the workload fared."""
        self.passed = False
        self.why = f"{self.why}; {left}" if self.why else left


class DrillFailed(Exception):
    """The workload did not pass, or the fault could not be tried."""

    def __init__(self, why: str, evidence: list[str] | None = None) -> None:
        super().__init__(why)
        self.evidence = evidence or []


def in_order_of_trial(faults: list[Fault]) -> list[tuple[int, Fault]]:
    """With their places. DCGM's errors go last, since they linger."""
    return sorted(enumerate(faults), key=lambda each: each[1].kind is FaultKind.DCGM)


def parse_faults(names: list[str], errors_file: str | None) -> list[Fault]:
    """A file of errors with no `dcgm:` fault named means all of its errors."""
    own = read_errors(errors_file) if errors_file else {}
    known = {name.lower(): error for name, error in (BUILT_IN | {"PCIe": BUILT_IN["PCIReplay"]} | own).items()}
    if own and not any(name.startswith("dcgm:") for name in names):
        names = [*names, *(f"dcgm:{name}" for name in own)]
    faults = []
    for name in names:
        kind, _, rest = name.partition(":")
        if kind == FaultKind.DCGM and rest.lower() in known:
            faults.append(Fault(name, FaultKind.DCGM, known[rest.lower()]))
        elif kind == FaultKind.COMMAND and rest.strip():
            faults.append(Fault(name, FaultKind.COMMAND, command=rest))
        elif name in CAUSES:
            faults.append(Fault(name, FaultKind(name)))
        else:
            choices = [*CAUSES, *(f"dcgm:{each}" for each in BUILT_IN | own), "command:CMD"]
            raise OutlastError(f'--fault: "{name}" is not known. {did_you_mean(name, choices)}')
    return faults


def read_errors(path: str) -> dict[str, DcgmError]:
    """Either a mapping from names to errors, or a list of errors that each have a `name`."""
    text, name = read_text(path, 1 << 20), shown(path)

    def unique(pairs: list[tuple[str, object]]) -> Json:
        keys = [key for key, _ in pairs]
        if twice := [key for key in keys if keys.count(key) > 1]:
            line = text.count("\n", 0, text.rfind(json.dumps(twice[0]))) + 1
            raise OutlastError(f'{name}:{line}: "{twice[0]}" is given twice. Keep one.')
        return dict(pairs)

    try:
        data = json.loads(text, object_pairs_hook=unique)
    except (json.JSONDecodeError, RecursionError) as error:
        raise OutlastError(
            f"{name}:{getattr(error, 'lineno', 1)}: this is not JSON ({getattr(error, 'msg', error)}). Fix it."
        ) from None
    if isinstance(data, list) and all(isinstance(entry, dict) and "name" in entry for entry in data):
        data = unique([(str(entry["name"]), entry) for entry in data])
    if not (isinstance(data, dict) and data):
        raise OutlastError(
            f'{name}:1: this names no errors. Write {{"XID": {{"f_param": 230, "v_param": 48, "msg": "..."}}}}.'
        )
    errors = {}
    for key, entry in data.items():
        try:
            errors[key] = DcgmError(int(str(entry["f_param"])), int(str(entry["v_param"])), entry["msg"].strip())
            if not errors[key].message:
                raise ValueError
        except (KeyError, TypeError, ValueError, AttributeError):
            line = text.count("\n", 0, max(0, text.find(json.dumps(key)))) + 1
            raise OutlastError(
                f'{name}:{line}: "{key}" needs whole numbers in f_param and v_param, and text in msg.'
            ) from None
    return errors
