"""Fetching from the hosts of an SSH site, whose run folder is on this machine."""

from __future__ import annotations

import contextlib
import os

from ...backends.ssh.command import bootstrap, ssh_command
from ...base.errors import OutlastError
from ...base.io.channel import ChannelClosedError
from ...protocol.plan import Site
from ...protocol.remote import ListFiles, Product
from ...rundir.folder import RunFolder
from ..connection import Connection
from ..ssh import Ssh
from ..terminal import Streams
from .download import Download


def fetch_from_hosts(download: Download, site: Site, run: RunFolder, products: list[Product]) -> None:
    """A host that cannot be reached costs only its own files."""
    for host in sorted({product.host for product in products}):
        own = [product for product in products if product.host == host]
        try:
            if not host:
                raise OutlastError("its task has not started")
            ssh = Ssh(ssh_command(site, host), site.folder if os.path.isdir(site.folder) else None)
            with contextlib.closing(Connection(ssh, host, Streams())) as connection:
                connection.start(bootstrap("serve_files", run.id), site.python or "python3")
                download.over(connection, ListFiles(own, run.path))
        except (OutlastError, ChannelClosedError) as error:
            why = str(error).rstrip(".") or f"the connection to {host} was lost"
            done = {*download.result.fetched, *download.result.unchanged, *download.result.kept}
            download.result.failed |= {product.target: why for product in own if product.target not in done}
