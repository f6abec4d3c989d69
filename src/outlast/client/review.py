"""Just before a plan goes to a coordinator: what has changed, and whether the user must be asked about it."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

from ..backends.gateway import Say
from ..base.errors import OutlastError
from ..base.io.records import Json
from ..protocol.plan import Plan
from ..protocol.provenance import Verdict
from ..provenance import variables
from ..rundir.folder import RunFolder
from .freezing import Snapshot

Ask = Callable[[list[str]], Verdict]  # is told what is stale, and returns the answer or raises OutlastError
ANSWERS = (Verdict.RERUN.value, Verdict.KEEP.value)


def environment_of(folder: RunFolder, may_write: bool = True) -> dict[str, str] | None:
    """This command's variables, as a plan holds them. None if the folder has no salt that we may read."""
    salt = folder.salt(may_write)
    return None if salt is None else variables.digests(os.environ, salt)


def check_answer(caller: str, answer: str | None) -> str | None:
    if answer not in (None, *ANSWERS):
        raise OutlastError(f'{caller}: stale={answer!r} is neither "rerun" nor "keep".')
    return answer


def refuse_to_guess(lines: list[str]) -> Verdict:
    raise OutlastError(
        *lines, 'Nothing has been changed. Pass stale="rerun" to repeat it, or stale="keep" to accept it.'
    )


def reviewed(folder: RunFolder, plan: Json, code: Sequence[Snapshot], is_an_edit: bool, ask: Ask, say: Say) -> Json:
    """The plan, with the changes that were found and, where one was due, the user's answer."""
    from ..core.reconcile import wording  # a first run needs none of these
    from ..core.reconcile.proposal import Trigger
    from .preview import Preview

    preview = Preview(folder, Plan.from_json(plan), code, Trigger.EDIT if is_an_edit else Trigger.START)
    if is_an_edit and (names := preview.other_values()):
        raise OutlastError(
            f"--now: a live run keeps the environment that it began with, where ${names[0]} is not as it is here. "
            "Leave out --now to start this when it ends, or unset that variable to go on with the run's value."
        )
    answer = plan["stale"]
    may_need_consent = answer != Verdict.RERUN and preview.may_be_costly
    if may_need_consent and (found := preview.diff(Verdict(answer or "rerun"))).is_costly:
        answer = answer or ask(wording.question(preview.state, found)).value
    for warning in preview.warnings:
        say(warning)
    return plan | {"changed": [each.to_json() for each in preview.changed], "stale": answer}


def has_been_edited(folder: RunFolder, plan: Json) -> bool:
    """Whether a live run's work was made from other files or variables than this command's would be."""
    from ..core.reconcile.proposal import Trigger
    from .preview import Preview

    asked = Plan.from_json(plan)
    preview = Preview(folder, asked, trigger=Trigger.END)
    return any(each.rerun or each.recalled for each in preview.diff().stages.values())
