"""Takes each order as it comes, so that the next shard fills the window while the last one's calls end."""

from __future__ import annotations

import asyncio
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator

from ....base.process.signals import SIGNALLED
from ....base.text import some_of
from ....protocol.worker import MapOrder, RowsRunOut, WorkerReply
from ...serving import AgentConnection, flush_output
from .. import replies
from ..bad_rows import Control
from ..encoding import OutvotedError
from ..function import CodeChangedError, Function, LoadError
from ..shard import Shard, open_input
from .calls import Calls
from .sifter import Intake, Sifter

# A function that reads one of these gets one shard at a time, since a process has only one value for each.
_OF_ONE_SHARD = {
    "shard",
    *(f"OUTLAST_{name}" for name in ("SHARD", "TASK", "TASK_DIR", "ATTEMPT", "INPUT", "OUTPUT", "NEEDS")),
}


class Mapper:
    """Keeps the function loaded from one shard to the next."""

    def __init__(self, line: AgentConnection, function: Function, first: MapOrder, shards: set[Shard]) -> None:
        self._line, self._function, self._control = line, function, Control()
        self._calls, self._intake = (
            Calls(function, first.body.concurrency, self._control),
            Intake(first.body.concurrency),
        )
        self._shards = shards  # that are being mapped
        self._loaded_for: str | None = first.inputs  # None if it is to be loaded anew
        self._users, self._users_changed = 0, asyncio.Condition()  # shards that rely on it as it is loaded

    async def serve(self, first: MapOrder, orders: Iterator[MapOrder]) -> None:
        loop = asyncio.get_running_loop()
        incoming: asyncio.Queue[MapOrder | None] = asyncio.Queue()

        def listen() -> None:
            for each in orders:
                loop.call_soon_threadsafe(incoming.put_nowait, each)
            loop.call_soon_threadsafe(incoming.put_nowait, None)

        threading.Thread(target=listen, daemon=True).start()
        order: MapOrder | None = first
        serving: set[asyncio.Future[None]] = set()
        while order:
            serving.add(task := asyncio.ensure_future(self._serve(order)))
            task.add_done_callback(_end_all_after_a_bug)
            task.add_done_callback(serving.discard)
            order = await incoming.get()
        await asyncio.gather(*serving)
        self._calls.disconnect()

    async def _serve(self, order: MapOrder) -> None:
        try:
            reply = await self._map(order)
        except replies.FAULTS as error:
            reply = replies.reply_to(error, order)
        if replies.calls_for_a_new_load(reply) and not order.body.chat:
            self._loaded_for = None
        self._line.report(order.marker, reply._replace(cpu=self._function.take_cpu_seconds(), attempt=order.attempt))

    async def _map(self, order: MapOrder) -> WorkerReply:
        outvoted, loaded_for = list[OutvotedError](), self._function.load_seconds
        while True:
            try:
                return await asyncio.to_thread((await self._map_once(order, outvoted)).finish)
            except (CodeChangedError, OutvotedError) as error:
                outvoted = replies.start_afresh(error, outvoted, order, self._function.load_seconds - loaded_for)

    async def _map_once(self, order: MapOrder, outvoted: list[OutvotedError]) -> Shard:
        opening = asyncio.get_running_loop().run_in_executor(None, open_input, order, outvoted)
        try:
            version = await self._use_the_function(order)
        except LoadError:
            await asyncio.gather(opening, return_exceptions=True)  # it writes into this attempt's folder
            raise
        try:
            shard = await asyncio.to_thread(
                Shard, order, self._line, await opening, version, self._control, self._function.clock
            )
            await self._sift(shard)
            return shard
        finally:
            self._users -= 1
            async with self._users_changed:
                self._users_changed.notify_all()

    async def _use_the_function(self, order: MapOrder) -> str:
        """Returns its version. It is loaded anew only once no other shard is using it."""
        async with self._users_changed:
            await self._users_changed.wait_for(lambda: self._is_current(order) or not self._users)
            self._function.set_variables(order.env)
            if not self._is_current(order):
                self._calls.disconnect()
            self._loaded_for, version = order.inputs, self._function.ready()
            self._users += 1
        return version

    def _is_current(self, order: MapOrder) -> bool:
        return self._loaded_for == order.inputs and self._function.is_current()

    async def _sift(self, shard: Shard) -> None:
        has_asked = False

        def ask_for_more() -> None:
            nonlocal has_asked
            if not has_asked and self._function.variables.isdisjoint(_OF_ONE_SHARD):
                has_asked = True
                self._line.tell(shard.order.marker, RowsRunOut(shard.order.attempt))

        self._shards.add(shard)
        with shard.mapping():
            try:
                await Sifter(self._calls, self._intake, shard, ask_for_more).sift()
            finally:
                self._shards.remove(shard)


def _end_all_after_a_bug(task: asyncio.Future[None]) -> None:
    """Or its attempt would wait for ever."""
    if isinstance(error := task.exception(), Exception):
        traceback.print_exception(type(error), error, error.__traceback__)
        sys.exit(1)


def serve(line: AgentConnection, function: Function, first: MapOrder, orders: Iterator[MapOrder]) -> None:
    shards: set[Shard] = set()

    async def run() -> None:
        code = SIGNALLED + signal.SIGTERM
        asyncio.get_running_loop().add_signal_handler(
            signal.SIGTERM, sys.exit, code
        )  # between two steps, so all is whole
        await Mapper(line, function, first, shards).serve(first, orders)

    try:
        asyncio.new_event_loop().run_until_complete(run())
    except SystemExit as leaving:
        for shard in shards:
            shard.saved.save()
            shard.tell()
            if rows := [f"{place + 1:,}" for place in sorted(shard.under_way)]:
                replies.log(f"outlast: {shard.order.env['OUTLAST_TASK']} was waiting for the rows {some_of(rows, 20)}")
        flush_output()
        os._exit(leaving.code if isinstance(leaving.code, int) else 1)  # without a wait for our threads
