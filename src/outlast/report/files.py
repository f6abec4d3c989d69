"""JUnit and CSV reports. Names and logs stay text in both."""

from __future__ import annotations

import csv
import io
import json
import re
from xml.etree import ElementTree

from ..base.text import last_lines, printable
from ..protocol.causes import Cause
from ..protocol.summary import Summary
from ..store.attempts import AttemptRecord
from ..store.history import History
from .tasks import accepted, named_outputs, state_of, task_json

_OUTCOMES = {"failure": "failures", "error": "errors", "skipped": "skipped"}


def add(parent: ElementTree.Element, tag: str, text: str = "", **attributes: object) -> ElementTree.Element:
    element = ElementTree.SubElement(parent, tag, {key: printable(str(value)) for key, value in attributes.items()})
    element.text = printable(text) or None
    return element


def finish_junit(root: ElementTree.Element) -> bytes:
    for group in [*root, root]:
        cases = list(group.iter("testcase"))
        group.set("tests", str(len(cases)))
        group.set("time", f"{sum(float(case.get('time', 0)) for case in cases):.3f}")
        for tag, total in _OUTCOMES.items():
            group.set(total, str(sum(case.find(tag) is not None for case in cases)))
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)) + b"\n"


def log_tail(history: History, attempt: AttemptRecord, lines: int) -> str:
    logs = [log for log in history.logs(attempt) if log.folder.name == attempt.agent]
    return "\n".join(last_lines(logs[0].tail(), lines) or attempt.tail)


def junit(history: History, tasks: list[int], summary: Summary) -> bytes:
    """A task that has not finished is an error, so that a stopped run never looks green."""
    run_state, is_live = history.state, summary.is_live
    root = ElementTree.Element("testsuites", name=printable(run_state.plan.name))
    suites: dict[str, ElementTree.Element] = {}
    for task in tasks:
        stage, attempts = run_state.stage_of[task].spec.name, history.attempts(task)
        if stage not in suites:
            suites[stage] = add(root, "testsuite", name=stage)
        seconds = f"{(attempts[-1].wall or 0) if attempts else 0:.3f}"
        case = add(
            suites[stage],
            "testcase",
            name=run_state.ids[task],
            classname=f"{run_state.plan.name}.{stage}",
            time=seconds,
        )
        _describe(case, history, task, state_of(history, task, is_live))
    if summary.problems:
        case = add(
            add(root, "testsuite", name="outlast"), "testcase", name="run", classname=run_state.plan.name, time=0
        )
        add(case, "error", "\n".join(summary.problems), message=summary.problems[0])
    return finish_junit(root)


def _describe(case: ElementTree.Element, history: History, task: int, state: str) -> None:
    attempts = history.attempts(task)
    since_success = attempts[
        max((place + 1 for place, each in enumerate(attempts[:-1]) if each.succeeded), default=0) :
    ]
    failures = [each for each in since_success if each.cause not in (None, Cause.CANCELLED) and not each.is_to_resume]
    properties = {"attempts": str(len(attempts))} | (
        {"passed_on_retry": "true"} if failures and state == "succeeded" else {}
    )
    properties |= {name: " ".join(paths) for name, paths in named_outputs(history, accepted(history, task)).items()}
    listed = add(case, "properties")
    for name, value in properties.items():
        add(listed, "property", name=name, value=value)
    if state == "succeeded":
        for failure in failures:  # Surefire's mark for a flaky test, which Jenkins and others read
            flaky = add(case, "flakyFailure", message=f"on {failure.node}: {failure.why}", type=failure.cause)
            add(flaky, "stackTrace", log_tail(history, failure, 20))
    elif state == "failed" and history.state.may_fail(task):
        add(
            case,
            "skipped",
            log_tail(history, attempts[-1], 50),
            message=f"failed, which is allowed: {attempts[-1].why}",
        )
    elif state == "failed":
        last = attempts[-1]
        add(case, "failure", log_tail(history, last, 50), message=f"on {last.node}: {last.why}", type=last.cause)
    elif state == "skipped":
        add(case, "skipped", message="a task that it needs did not succeed")
    else:
        add(case, "error", message=f"not finished: it is {state}", type="unfinished")


def csv_report(history: History, tasks: list[int], is_live: bool) -> bytes:
    described = [task_json(history, task, is_live) for task in tasks]
    measured = ["node", "exit_code", "cause", "started", "ended", "wall_seconds", "cpu_seconds", "peak_memory_mb"]
    header, columns = ["id", "stage", "state", "attempts", *measured], []
    for group in ("params", "metrics", "outputs"):
        for key in dict.fromkeys(key for task in described for key in task[group]):
            header.append(f"{group}.{key}" if key in header else key)
            columns.append((group, key))
    out = io.StringIO()
    writer = csv.writer(out)
    writer.writerow(map(_cell, header))
    for task in described:
        last = task["attempts"][-1] if task["attempts"] else {}
        row = [task["id"], task["stage"], task["state"], len(task["attempts"]), *map(last.get, measured)]
        writer.writerow(map(_cell, row + [task[group].get(key) for group, key in columns]))
    return out.getvalue().encode()


def _cell(value: object) -> str:
    """A spreadsheet would run text that starts like a formula, so that gets a ' in front."""
    text = (
        "" if value is None else printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
    )
    is_number = re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text)
    return "'" + text if text.lstrip()[:1] in ("=", "+", "-", "@") and not is_number else text
