"""JUnit XML, for CI systems. Names and logs are made printable, since XML cannot hold control characters."""

from __future__ import annotations

from xml.etree import ElementTree

from ..base.text import printable
from ..protocol.summary import Summary
from ..store.attempts import AttemptRecord
from ..store.history import History
from .tasks import accepted, log_tail, named_outputs, state_of

_OUTCOMES = {"failure": "failures", "error": "errors", "skipped": "skipped"}


def add_element(parent: ElementTree.Element, tag: str, text: str = "", **attributes: object) -> ElementTree.Element:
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


def junit(history: History, tasks: list[int], summary: Summary) -> bytes:
    """A task that has not finished is an error, so that a stopped run never looks green."""
    run_state, is_live = history.state, summary.is_live
    root = ElementTree.Element("testsuites", name=printable(run_state.plan.name))
    suites: dict[str, ElementTree.Element] = {}
    for task in tasks:
        stage, attempts = run_state.stage_of[task].spec.name, history.attempts(task)
        if stage not in suites:
            suites[stage] = add_element(root, "testsuite", name=stage)
        seconds = f"{(attempts[-1].wall or 0) if attempts else 0:.3f}"
        case = add_element(
            suites[stage],
            "testcase",
            name=run_state.ids[task],
            classname=f"{run_state.plan.name}.{stage}",
            time=seconds,
        )
        _describe(case, history, task, state_of(history, task, is_live))
    if summary.problems:
        case = add_element(
            add_element(root, "testsuite", name="outlast"),
            "testcase",
            name="run",
            classname=run_state.plan.name,
            time=0,
        )
        add_element(case, "error", "\n".join(summary.problems), message=summary.problems[0])
    return finish_junit(root)


def _failures_since_success(attempts: list[AttemptRecord]) -> list[AttemptRecord]:
    """A success before the last attempt belongs to an earlier result, and so does all that came before it."""
    first = max((place + 1 for place, each in enumerate(attempts[:-1]) if each.succeeded), default=0)
    return [each for each in attempts[first:] if each.cause and not each.cause.was_asked_for and not each.is_to_resume]


def _describe(case: ElementTree.Element, history: History, task: int, state: str) -> None:
    generation = history.state.generation.get(task, 0)  # so that a nightly --fresh counts only its own
    attempts = [each for each in history.attempts(task) if each.generation == generation]
    failures = _failures_since_success(attempts)
    properties = {"attempts": str(len(attempts))}
    if failures and state == "succeeded":
        properties["passed_on_retry"] = "true"
    properties |= {name: " ".join(paths) for name, paths in named_outputs(history, accepted(history, task)).items()}
    listed = add_element(case, "properties")
    for name, value in properties.items():
        add_element(listed, "property", name=name, value=value)
    if state == "succeeded":
        for failure in failures:  # Surefire's mark for a flaky test, which Jenkins and others read
            flaky = add_element(case, "flakyFailure", message=f"on {failure.node}: {failure.why}", type=failure.cause)
            add_element(flaky, "stackTrace", log_tail(history, failure, 20))
    elif state == "failed" and history.state.may_fail(task):
        add_element(
            case,
            "skipped",
            log_tail(history, attempts[-1], 50),
            message=f"failed, which is allowed: {attempts[-1].why}",
        )
    elif state == "failed":
        last = attempts[-1]
        add_element(
            case, "failure", log_tail(history, last, 50), message=f"on {last.node}: {last.why}", type=last.cause
        )
    elif state == "pruned":
        add_element(case, "skipped", message="it was pruned")
    elif state == "skipped":
        add_element(case, "skipped", message="a task that it needs did not succeed")
    else:
        add_element(case, "error", message=f"not finished: it is {state}", type="unfinished")
