"""Where outlast starts on a login node, for a laptop."""

from __future__ import annotations

import gc
import sys

from ..base.io.records import Json
from ..remote.host.laptop import Laptop
from ..remote.host.server import Interface, serve
from .group import carry_out


def main() -> None:
    serve(sys.argv[1], Interface(_command, _query))
    gc.freeze()  # or Python would search all of it for garbage as it exits


def _command(args: list[str], laptop: Laptop) -> int:
    sys.argv[1:] = args
    try:
        return carry_out(laptop)
    except SystemExit as leaving:  # as click does when its output's reader has gone
        return leaving.code if isinstance(leaving.code, int) else 1


def _query(run: str, name: str, arguments: Json) -> object:
    if name == "top":
        from ..top import viewer

        return viewer.answer(arguments)
    from ..api.remote_run import answer

    return answer(run, name, arguments)
