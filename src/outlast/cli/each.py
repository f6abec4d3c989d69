from __future__ import annotations

import shlex
from xml.etree import ElementTree

import click

from ..base.errors import OutlastError
from ..base.io.records import Json
from ..base.text import duration
from ..client.everywhere import LONGEST_TIME_REQUEST, HostAnswer, Patience, choose, run_on_each
from ..client.sites import surveyed_site
from ..recipe.syntax.grammar import parse_hosts
from ..report.junit import add_element, finish_junit
from ..report.progress import say
from .forwarding import forward_to_a_site
from .shared import json_option, option_option, parse_timeout, print_json, print_lines, write_file


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--on", default="local", metavar="SITE", help="local, slurm, ssh:HOSTS, or a site's name.")
@option_option
@click.option("--nodes", metavar="LIST", help="Only these hosts, as in n[1-4],n7.")
@click.option("--gpus", type=click.IntRange(0), default=0, metavar="N", help="GPUs for the command, on each host.")
@click.option("--junit", type=click.Path(dir_okay=False), metavar="FILE", help="Write a test case for each host.")
@click.option("--recipe", type=click.Path(), help="A recipe whose `sites` to look in.")
@click.option("--timeout", default="10m", show_default=True, metavar="TIME", help="How long to wait for every host.")
@click.option("--dir", "folder", type=click.Path(file_okay=False), help="Where to keep the run while it lasts.")
@json_option
@click.argument("command", nargs=-1, required=True)
def each(
    on: str,
    site_options: list[str] | None,
    nodes: str | None,
    gpus: int,
    junit: str | None,
    recipe: str | None,
    timeout: str,
    folder: str | None,
    as_json: bool,
    command: tuple[str, ...],
) -> int:
    """Run a command once on every host, and group equal output.

    \b
    Examples:
      outlast each --on 'ssh:n[1-4]' -- uname -r
      outlast each --on slurm -- 'df /scratch | tail -1'
      outlast each --on slurm --nodes 'gpu[01-16]' --gpus 8 --junit burn-in.xml -- ./gpu_burn 120
    """
    patience = parse_timeout(timeout)
    if (status := forward_to_a_site(on, recipe)) is not None:
        return status
    site = surveyed_site(on, [recipe] if recipe else [], say, options=site_options or ())
    site.health = None
    script = command[0] if len(command) == 1 else shlex.join(command)
    hosts, size, unfit = choose(site, _named_hosts(nodes), gpus, say)
    # A longer request might be refused, so a longer wait takes whatever time the site grants.
    size = size._replace(time=patience if patience <= LONGEST_TIME_REQUEST else None)
    answers = run_on_each(site, hosts, size, script, folder, Patience(patience), say) if hosts or not unfit else {}
    silence = f"no answer within {duration(patience)}"
    answers = {
        host: each._replace(error=silence) if each.is_silence else each for host, each in answers.items()
    } | unfit
    if junit:
        write_file(junit, _junit(answers, site.name))
    groups: dict[object, Json] = {}
    for host, (code, output, error, _) in sorted(answers.items()):
        alike: Json = {"hosts": [], "exit_code": code, "output": output, "error": error}
        groups.setdefault((code, output, error), alike)["hosts"].append(host)
    if as_json:
        print_json({"groups": list(groups.values())})
    else:
        for group in groups.values():
            error = f" ({group['error']})" if group["error"] else ""
            print_lines([f"--- {', '.join(group['hosts'])}{error}", *group["output"].splitlines()])
    return int(any(group["error"] for group in groups.values()))


def _named_hosts(text: str | None) -> list[str]:
    try:
        return [] if text is None else parse_hosts(text)
    except ValueError as error:
        raise OutlastError(f"--nodes: {error}") from None


def _junit(answers: dict[str, HostAnswer], site: str) -> bytes:
    """A host that did not run the command is an error, so that it never looks sound."""
    root = ElementTree.Element("testsuites", name="each")
    suite = add_element(root, "testsuite", name="each")
    for host, answer in sorted(answers.items()):
        case = add_element(suite, "testcase", name=host, classname=f"each.{site}", time=f"{answer.seconds:.3f}")
        if answer.error:
            add_element(case, "error" if answer.exit_code is None else "failure", answer.output, message=answer.error)
        else:
            add_element(case, "system-out", answer.output)
    return finish_junit(root)
