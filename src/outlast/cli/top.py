from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

import click

from ..base.errors import OutlastError
from ..top.pictures import Page, Picture, View
from .forwarding import linked_run
from .shared import dir_option, open_run

if TYPE_CHECKING:
    from ..remote.connection import Connection
    from ..remote.links import Project, RunLink


@click.command()
@dir_option
def top(folder: str | None) -> None:
    """Watch and steer your runs on one screen: tasks, logs, curves and nodes. Press ? for its keys.

    \b
    Examples:
      outlast top
      outlast top --dir nightly
    """
    if importlib.util.find_spec("textual") is None:
        raise OutlastError(
            f"`top` needs Textual, which {sys.executable} lacks. Install the `top` extra: pip install 'outlast[top]'."
        )
    if not (sys.stdin.isatty() and sys.stdout.isatty() and sys.stderr.isatty()):
        raise OutlastError("`top` needs a terminal. In a script, use `outlast status --json --tasks`.")
    if linked := linked_run(folder):
        _from_a_laptop(*linked)
    else:
        from ..top.viewer import Viewer

        _show(_first_view(folder), Viewer().picture)


def _first_view(folder: str | None) -> View:
    """Outside any project, it opens on the list of runs."""
    from ..client.finding import every_run

    try:
        return View(open_run(folder).path)
    except OutlastError:
        if folder or not (runs := every_run()):
            raise
        return View(runs[0].path, Page.RUNS)


def _show(view: View, look: Callable[[View], Picture], dir_prefix: str = "") -> None:
    from ..top.app import Top

    if error := Top(view, look, dir_prefix).run(mouse=False):  # so that text can be selected as usual
        raise error


def _from_a_laptop(project: Project, link: RunLink) -> None:
    """The screen closes while a lost connection is made again, since that may ask for a password."""
    from ..protocol.remote import Query
    from ..remote.client import PATIENCE_TO_WATCH, Client
    from ..remote.links import login_for
    from ..remote.terminal import Streams

    view = View(link.folder)

    def show_over(connection: Connection) -> None:
        def look(asked: View) -> Picture:
            return Picture.from_json(connection.request(Query(asked.folder, "top", asked.to_json())))

        _show(view, look, f"{link.login.site_name}:")

    Client(project, login_for(project, link), Streams(captured=bytearray())).do(show_over, PATIENCE_TO_WATCH)
