from __future__ import annotations

import click

from ..client.steering import new_id
from ..protocol.requests import HoldRequest
from .shared import Filter, dir_option, json_option, only_option
from .steering import steer


@click.command()
@only_option
@dir_option
@json_option
def release(only: Filter, folder: str | None, as_json: bool) -> None:
    """Carry on after `hold`.

    \b
    Examples:
      outlast release
      outlast release --only lr=1e-4
    """
    steer(folder, only, as_json, lambda session: HoldRequest(session, new_id(), only, is_held=False))
