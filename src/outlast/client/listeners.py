"""Checking `notify` before a run, since a fault in it would otherwise show only as a notice that never comes."""

from __future__ import annotations

import os

from ..base.taskid import substitute, variables_in
from ..protocol.plan import Notify
from ..recipe.syntax.document import Problems


def check_listeners(listeners: list[Notify], problems: Problems) -> None:
    urls = [url for listener in listeners for url in listener.get("to", ())]
    if not urls:
        return
    try:
        import apprise
    except ImportError:
        problems.include("notify.to needs Apprise. Install it with: pip install 'outlast[notify]'")
        return
    for place, url in enumerate(urls, 1):
        if unset := [name for name in variables_in(url) if not os.environ.get(name)]:
            problems.warnings.append(f"notify.to: ${unset[0]} is not set, so nothing will be sent there.")
        elif not apprise.Apprise().add(substitute(url, os.environ)):
            problems.include(f"notify.to: entry {place} is not a URL that Apprise knows. Write it like ntfy://TOPIC.")
