"""A worker's plugin: it holds the worker's jobs, answers the client, and announces the leave.

Everything here runs on the worker's event loop, and so hands whatever can wait to a thread.
"""

from __future__ import annotations

import asyncio
import contextlib
import signal
import time
from collections import deque
from typing import Any

from distributed import Worker, WorkerPlugin
from distributed.core import Status
from distributed.protocol import to_serialize

from gocomm import _sigterm
from gocomm._errors import AbortedError, Error
from gocomm._job import private_rendezvous
from gocomm._ports import reserve_ports
from gocomm.dask._protocol import HOLD, LEAVE_GRACE, NAME, Failure, News, Order, Sealed
from gocomm.dask._run import Run, Seat, in_thread

_TICK = 0.05


def install(dask_worker: Worker) -> None:
    """Unlike a plugin that is registered with the cluster, this waits for no other worker."""
    if NAME not in dask_worker.plugins:
        dask_worker.plugins[NAME] = agent = Agent(dask_worker)
        dask_worker.handlers[NAME] = agent.handle


class Agent(WorkerPlugin):  # type: ignore[misc]
    name = NAME

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.seats: dict[str, Seat] = {}
        # Jobs that were released, since that can overtake the start of their run.
        self._over: deque[str] = deque(maxlen=1024)
        self._closing: str | None = None
        self._termination: object = None
        self._loop = asyncio.get_running_loop()

    async def handle(self, incarnation: str, request: Sealed) -> Any:
        if incarnation != self._worker.id:
            return None
        method, args = request.content
        try:
            reply = await getattr(self, method)(*args)
        except Exception as error:
            reply = Failure.of(error)
        return to_serialize(Sealed(reply))

    def _seat(self, job: str, client: str | None = None) -> Seat:
        """Find this worker's seat in a job. Given the client, make it if need be."""
        if job not in self.seats:
            if client is None or job in self._over:
                raise AbortedError(self._closing or "the communicator has been freed")
            self.seats[job] = Seat(client)
        return self.seats[job]

    async def host(self, job: str, client: str, size: int, interface: str | None) -> str:
        """Serve the rendezvous of a new job, and return its ticket."""
        seat = self._seat(job, client)
        rendezvous = await in_thread(lambda: private_rendezvous(size, {"interface": interface}))
        if self.seats.get(job) is not seat:
            await in_thread(rendezvous.stop)
            raise AbortedError("the communicator has been freed")
        seat.rendezvous = rendezvous
        return rendezvous.ticket

    async def greet(self) -> None:
        """Show that this worker answers."""

    async def start(self, order: Order) -> None:
        seat = self._seat(order.job, order.client if order.ticket else None)
        seat.run = Run(self._worker, seat, order)
        self._notice_leave()
        self._watch_sigterm()
        seat.run.start()

    async def poll(self, job: str) -> News:
        """Wait a little for news of the run. The news of its end is given once."""
        seat = self._seat(job)
        run = seat.run
        assert run is not None
        deadline = time.monotonic() + HOLD
        while not run.stirred.is_set() and time.monotonic() < deadline:
            self._notice_leave()  # Dask has no hook for the start of a retirement
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(run.stirred.wait(), _TICK)
        self._notice_leave()
        news = run.news()
        if news.result is not None or news.failure:
            seat.run = None
            self._watch_sigterm()
        return news

    async def abort(self, job: str, reason: str) -> None:
        if (seat := self.seats.get(job)) and seat.run:
            seat.run.abort(reason)

    async def probe(self, job: str, rank: int) -> Error | None:
        """Say why that rank is gone, if this one knows by now."""
        seat = self._seat(job)
        if rank not in seat.probes:
            seat.probes[rank] = in_thread(lambda: seat.probe(rank))
        probe = seat.probes[rank]
        await asyncio.wait([probe], timeout=HOLD)
        if not probe.done():
            return None
        seat.probes.pop(rank, None)
        return probe.result()

    async def release(self, job: str, reason: str) -> None:
        self._over.append(job)
        if seat := self.seats.pop(job, None):
            if seat.run:
                seat.run.abort(reason)
            self._watch_sigterm()
            await in_thread(lambda: seat.free(self._closing))

    async def forget(self, client: str) -> None:
        jobs = [job for job, seat in self.seats.items() if seat.client == client]
        await asyncio.gather(*(self.release(job, "its Dask client has closed") for job in jobs))

    async def find_ports(self, count: int) -> list[int]:
        def find() -> list[int]:
            with reserve_ports(count) as ports:
                return ports

        return await in_thread(find)

    def _runs(self) -> list[Run]:
        return [seat.run for seat in self.seats.values() if seat.run]

    def _notice_leave(self) -> None:
        retiring = self._worker.status == Status.closing_gracefully
        if reason := self._closing or ("the Dask worker is retiring" if retiring else None):
            for run in self._runs():
                run.announce_leave(reason)

    async def _leave(self, reason: str) -> None:
        """Announce the leave, give the runs time to end and be collected, and go."""
        self._closing = self._closing or reason
        self._notice_leave()
        deadline = time.monotonic() + LEAVE_GRACE
        if self._runs():
            while self._runs() and time.monotonic() < deadline:
                await asyncio.sleep(_TICK)
            await asyncio.sleep(_TICK)  # the last reply is on its way out
        await asyncio.gather(*(self.release(job, reason) for job in list(self.seats)))

    async def teardown(self, worker: Worker) -> None:
        self._notice_leave()
        await self._leave("the Dask worker is closing")

    def _watch_sigterm(self) -> None:
        """A nanny's child has no handler, and dies at once. During a run, let it say so first."""
        if not self._worker.nanny or not _sigterm.on_main_thread() or self._termination:
            return
        if not self._runs():
            _sigterm.unwatch(self._on_sigterm)
        elif signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            _sigterm.watch(self._on_sigterm)

    def _on_sigterm(self) -> None:
        if not self._termination:
            self._termination = asyncio.run_coroutine_threadsafe(self._terminate(), self._loop)

    async def _terminate(self) -> None:
        try:
            await self._leave("the Dask worker has received SIGTERM")
        finally:
            _sigterm.unwatch(self._on_sigterm)
            signal.raise_signal(signal.SIGTERM)
