from __future__ import annotations

import os
import re
import signal
import time
from dataclasses import asdict
from typing import Any
from xml.etree import ElementTree

import click

from ..base.errors import OutlastError
from ..base.text import duration
from ..client.prepare import prepare
from ..client.sources import Invocation, WorkSource
from ..drill.faults import CAUSES, CLEARING, DrillVerdict, Fault, Settings, in_order_of_trial, parse_faults
from ..drill.recipe import Drill, check_applicable, default_faults
from ..drill.script import ScriptDrill, check_faults
from ..recipe.sites import resolve_site
from ..report.junit import add_element, finish_junit
from ..report.progress import say
from ..rundir.folder import DEFAULT_PARENT
from .forwarding import forward_work
from .run import request_from
from .shared import confirm, json_option, parse_timeout, print_json, print_lines, recipe_options, write_file


@click.command()
@recipe_options
@click.option("--fault", "names", multiple=True, metavar="F", help=f"{', '.join(CAUSES)}, dcgm:NAME or command:CMD.")
@click.option("--ready", metavar="REGEX", help="A line that it prints once it is working.")
@click.option("--expect", metavar="REGEX", help="A line that it prints once it has recovered, such as 'resumed from'.")
@click.option("--timeout", default="10m", show_default=True, metavar="TIME", help="How long to wait at each step.")
@click.option("--node", metavar="NODE", help="The node to inject on. Default: one that the workload got.")
@click.option("--gpu", type=click.IntRange(0), metavar="I", help="The GPU for DCGM errors, by the node's own number.")
@click.option("--dcgm", "errors_file", type=click.Path(), metavar="FILE", help="DCGM errors to inject, as JSON.")
@click.option("--sbatch", type=click.Path(), metavar="SCRIPT", help="Drill a batch script, not a recipe.")
@click.option("--junit", "junit_file", type=click.Path(dir_okay=False), help="Write the verdicts for a CI system.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask before injecting DCGM errors.")
@json_option
def drill(
    names: tuple[str, ...],
    ready: str | None,
    expect: str | None,
    timeout: str,
    node: str | None,
    gpu: int | None,
    errors_file: str | None,
    sbatch: str | None,
    junit_file: str | None,
    yes: bool,
    as_json: bool,
    **flags: Any,
) -> int:
    """Inject faults into a real workload, and say whether it survives each. Exits 1 if not.

    With no --fault, it tries all that need no privileges and suit the site.

    \b
    Examples:
      outlast drill train.yaml --on slurm --ready 'step 10' --expect 'resumed from'
      outlast drill train.yaml --fault lose-node --fault dcgm:XID --yes
      outlast drill --sbatch train.slurm --ready 'Epoch 0' --dcgm errors.json
    """
    faults = parse_faults(list(names), errors_file)
    settings = Settings(ready, expect, parse_timeout(timeout), node, None if gpu is None else str(gpu))
    _check(faults, settings, sbatch, flags["recipes"])
    request = Invocation(on=flags["on"] or "slurm") if sbatch else request_from(flags)
    if (code := forward_work(WorkSource(request), [each for each in (sbatch, errors_file) if each])) is not None:
        return code
    if has_dcgm := any(fault.dcgm for fault in faults):
        say(CLEARING)
        confirm("Inject DCGM errors?", yes)
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that a CI system's kill cleans up as Ctrl-C does
        signal.signal(number, signal.default_int_handler)
    if sbatch:
        options = resolve_site(flags["on"] or "slurm", {}, os.getcwd(), options=flags["site_options"] or ()).options
        verdicts = ScriptDrill(sbatch, options, faults, settings, say).run()
    else:
        verdicts = _drill_recipe(flags, faults, settings)
    if junit_file:
        write_file(junit_file, _junit(verdicts))
    passed = all(verdict.passed for verdict in verdicts)
    if as_json:
        print_json({"passed": passed, "faults": [asdict(verdict) for verdict in verdicts]})
    else:
        print_lines(line for verdict in verdicts for line in _lines(verdict))
    if has_dcgm and not yes and any(verdict.injected for verdict in verdicts):
        say(CLEARING)
    return int(not passed)


def _check(faults: list[Fault], settings: Settings, sbatch: str | None, recipes: tuple[str, ...]) -> None:
    for flag, pattern in (("--ready", settings.ready), ("--expect", settings.expect)):
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise OutlastError(f"{flag}: /{pattern}/ is not a regular expression: {error}.") from None
    if sbatch and recipes:
        raise OutlastError("--sbatch takes no recipe. Drill one or the other.")
    if sbatch:
        check_faults(faults)
    if settings.gpu and not any(fault.dcgm for fault in faults):
        raise OutlastError("--gpu says where a DCGM error goes. Name one with --fault dcgm:NAME, or leave --gpu out.")


def _drill_recipe(flags: dict[str, Any], faults: list[Fault], settings: Settings) -> list[DrillVerdict]:
    request = request_from(flags)
    parent = os.path.join(
        request.folder or os.path.join(DEFAULT_PARENT, "drills"), time.strftime("%Y%m%d-%H%M%S-") + os.urandom(2).hex()
    )
    request.folder = parent
    prepared = prepare(WorkSource(request), say)
    check_applicable(prepared, faults, settings.node)
    verdicts: dict[int, DrillVerdict] = {}
    for place, fault in in_order_of_trial(faults or default_faults(prepared)):
        say(f"Drilling {fault.name}...")
        folder = os.path.join(parent, f"{place + 1}-{fault.kind}")
        verdicts[place] = Drill(prepared, fault, folder, settings, say).run(is_first=not verdicts)
    if not settings.expect and any(stage.checkpoint for stage in prepared.plan.stages):
        say("Without --expect, a task that starts over passes too. Name a line that it prints when it resumes.")
    return [verdicts[place] for place in sorted(verdicts)]


def _lines(verdict: DrillVerdict) -> list[str]:
    facts = []
    if verdict.detect_seconds is not None and verdict.detected:
        facts.append(f"detected{f' as {verdict.cause}' if verdict.cause else ''} in {duration(verdict.detect_seconds)}")
    if verdict.recovered:
        facts.append(f"recovered in {duration(verdict.recover_seconds or 0)}")
    story = "; ".join(filter(None, [", ".join(facts), verdict.why]))
    head = f"{'PASS' if verdict.passed else 'FAIL'}  {verdict.fault}: {story}"
    if verdict.passed:
        return [head]
    return [
        head,
        *(f"      | {line}" for line in verdict.evidence),
        *([f"      The run is in {verdict.dir}"] if verdict.dir else []),
    ]


def _junit(verdicts: list[DrillVerdict]) -> bytes:
    root = ElementTree.Element("testsuites", name="outlast drill")
    suite = add_element(root, "testsuite", name="drill")
    for verdict in verdicts:
        case = add_element(
            suite,
            "testcase",
            name=verdict.fault,
            classname="drill",
            time=verdict.recover_seconds or verdict.detect_seconds or 0,
        )
        if not verdict.passed:
            add_element(
                case, "failure" if verdict.injected else "error", "\n".join(verdict.evidence), message=verdict.why
            )
    return finish_junit(root)
