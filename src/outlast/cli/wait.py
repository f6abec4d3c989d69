from __future__ import annotations

import click

from ..client import control
from ..report.progress import say, show
from .shared import dir_option, json_option, laptop, live_elsewhere, open_run, print_status


@click.command()
@dir_option
@json_option
def wait(folder: str | None, as_json: bool) -> int:
    """Wait for the run to end. Ctrl-C stops only the waiting.

    \b
    Example:
      outlast wait && echo 'all done'
    """
    run = open_run(folder)
    if not folder or laptop():
        for hint in live_elsewhere(run):
            say(hint)
    summary = show(control.watch(run, say))
    print_status(summary, run, as_json, with_notes=False)
    return summary.exit_code
