"""The worker of a `map`: rows in, rows out, shard after shard. The user's code runs in a process of its own."""

from __future__ import annotations

import itertools
import signal
import sys
from collections.abc import Iterator

from ...base.background import Workers
from ...base.process.signals import SIGNALLED
from ...protocol.worker import MapOrder, WorkerReply
from ..serving import AgentConnection
from . import replies
from .bad_rows import Control
from .bisection import Sifter
from .encoding import OutvotedError
from .function import CodeChangedError, Function, LoadError
from .pipeline import Pipeline
from .shard import Shard, open_input


class Mapper:
    """Maps one shard at a time, and keeps the function loaded from each to the next."""

    def __init__(self, line: AgentConnection, function: Function) -> None:
        self._line, self._function, self._control = line, function, Control()
        self._inputs_digest = ""

    def serve(self, orders: Iterator[MapOrder]) -> None:
        for order in orders:
            self._function.set_variables(order.env)
            if order.inputs != self._inputs_digest:  # the function may have read them as it loaded
                self._inputs_digest = order.inputs
                self._function.stop()
            try:
                reply = self._map(order)
            except replies.FAULTS as error:
                reply = replies.reply_to(error, order)
            if replies.calls_for_a_new_load(reply):
                self._function.stop()
            self._line.report(order.marker, reply._replace(cpu=self._function.take_cpu_seconds()))

    def _map(self, order: MapOrder) -> WorkerReply:
        outvoted, loaded_for = list[OutvotedError](), self._function.load_seconds
        while True:
            try:
                shard = self._open(order, outvoted)
                with shard.mapping():
                    Sifter(Pipeline(self._function, shard), shard).sift()
                return shard.finish()
            except (CodeChangedError, OutvotedError) as error:
                outvoted = replies.start_afresh(error, outvoted, order, self._function.load_seconds - loaded_for)

    def _open(self, order: MapOrder, outvoted: list[OutvotedError]) -> Shard:
        opening = Workers().start(lambda: open_input(order, outvoted))  # while the function loads
        try:
            version = self._function.ready()
        except LoadError:
            opening.exception()  # it writes into this attempt's folder, so it must not outlast the attempt
            raise
        return Shard(order, self._line, opening.result(), version, self._control, self._function.clock)


def _leave(number: int, _frame: object) -> None:
    """By an exception, so that what has been made is saved."""
    signal.signal(number, signal.SIG_IGN)
    sys.exit(SIGNALLED + number)


def main() -> None:
    line = AgentConnection()
    signal.signal(signal.SIGTERM, _leave)
    orders = map(MapOrder._make, line.orders())
    first = next(orders)
    function = Function(first, lambda read: line.tell(first.marker, read))
    if first.body.has_a_window:
        from .window.mapper import serve

        serve(line, function, first, orders)
    else:
        Mapper(line, function).serve(itertools.chain([first], orders))
    function.stop()
