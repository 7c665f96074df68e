"""One worker's seat in a job, and the thread in which it calls a function there.

The thread is not one of Dask's. So a run waits for no task and no other run, and
cannot hold a slot that another needs in order to begin.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import inspect
import pickle
import threading
from collections.abc import Callable
from ctypes import byref, c_uint64
from typing import Any, TypeVar

import cloudpickle
from distributed import Worker
from distributed.worker import _worker_cvar

from gocomm._calls import SLICE, start
from gocomm._comm import Comm, Lineage
from gocomm._errors import AbortedError, BrokenCommError, Error, summarize
from gocomm._errors import TimeoutError as PendingError
from gocomm._job import Rendezvous, make_config
from gocomm._library import lib, load
from gocomm.dask._fetch import fetch
from gocomm.dask._protocol import Failure, News, Order

T = TypeVar("T")

_FINALIZE_TIMEOUT = 2.0
_current: contextvars.ContextVar[Run] = contextvars.ContextVar("gocomm_run")


def current_run() -> Run:
    """The run whose function is calling."""
    return _current.get()


def in_thread(function: Callable[[], T]) -> asyncio.Future[T]:
    """Call it in a new thread: a pool could be full, and would delay the process's exit."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=(work,), name="gocomm", daemon=True).start()
    return asyncio.wrap_future(future)


class Seat:
    """What one worker holds of one job. A job has one run at a time."""

    def __init__(self, client: str) -> None:
        self.client = client
        self.rendezvous: Rendezvous | None = None
        self.comm: Comm | None = None
        self.run: Run | None = None
        self.probes: dict[int, asyncio.Future[Error | None]] = {}
        self.joining = threading.Lock()

    def latest(self) -> Comm | None:
        """The communicator, or its successor if a function has reformed it."""
        return self.comm and self.comm._lineage.latest

    def join(self, order: Order, aborted: threading.Event) -> None:
        """Like init, but it ends on an abort, and its deadline is not that of later calls."""
        with self.joining:
            if aborted.is_set():
                return
            config = make_config(
                order.rank, order.size, address=order.ticket, interface=order.interface
            )
            load()
            handle = c_uint64()
            # The client's own deadline comes first, and names a silent worker by its address.
            request = start(lib.init, (byref(config), byref(handle)), order.patience + 5)
            while not request.done():
                if aborted.is_set():
                    request.cancel()
                with contextlib.suppress(PendingError):
                    request.wait(SLICE)
            request.wait()
            self.comm = Comm(handle, Lineage({"interface": order.interface}))

    def probe(self, rank: int) -> Error | None:
        try:
            if self.comm:
                self.comm.check_peer_health(rank)
        except BrokenCommError as error:
            return error
        except Error:
            pass
        return None

    def free(self, leaving: str | None) -> None:
        """A function that is still running gets an error from its next call."""
        with self.joining, contextlib.ExitStack() as stack:
            if self.rendezvous:
                stack.callback(self.rendezvous.stop)
            if comm := self.latest():
                if leaving:
                    with contextlib.suppress(Error):
                        comm.leave(leaving)
                with contextlib.suppress(Error):
                    comm.finalize(timeout=_FINALIZE_TIMEOUT)


class Run:
    """One call of a function on one worker. The function may use tell, deliver and these:

    worker is the Dask worker, leaving says why it is going, if it is, and aborted is
    set once the client has given the run up.
    """

    def __init__(self, worker: Worker, seat: Seat, order: Order) -> None:
        self.worker = worker
        self.leaving: str | None = None
        self.aborted = threading.Event()
        self.stirred = asyncio.Event()  # there is news
        self._seat = seat
        self._order = order
        self._loop = asyncio.get_running_loop()
        self._reason = ""
        self._messages: dict[object, bytes] = {}
        self._began = False
        self._end: asyncio.Future[bytes | Failure] | None = None

    def tell(self, message: object, topic: str | None = None) -> None:
        """Send the client a message, in place of any on that topic that it has yet to take."""
        pickled = cloudpickle.dumps(message)
        with contextlib.suppress(RuntimeError):  # the worker has closed
            self._loop.call_soon_threadsafe(self._post, topic or object(), pickled)

    def deliver(self, name: str, data: dict[Any, Any]) -> None:
        """Make these keys Dask's. The scheduler frees them unless the client holds that name."""

        async def hand_over() -> None:
            worker = self.worker
            nbytes = worker.update_data(data=data)["nbytes"]
            await worker.scheduler.gocomm_adopt(
                name=name, address=worker.address, incarnation=worker.id, nbytes=nbytes
            )

        self._check()
        # It must not be cancelled halfway, or the data would stay for good.
        work = asyncio.run_coroutine_threadsafe(hand_over(), self._loop)
        self._await(work)

    def _post(self, topic: object, message: bytes) -> None:
        self._messages.pop(topic, None)
        self._messages[topic] = message
        self.stirred.set()

    def start(self) -> None:
        self._end = in_thread(self._main)
        self._end.add_done_callback(lambda _: self.stirred.set())

    def news(self) -> News:
        self.stirred.clear()
        messages, self._messages = list(self._messages.values()), {}
        end = self._end.result() if self._end and self._end.done() else None
        if isinstance(end, Failure):
            return News(messages, self.leaving, self._began, None, end)
        return News(messages, self.leaving, self._began, end, None)

    def announce_leave(self, reason: str) -> None:
        if not self.leaving:
            self.leaving = reason
            self.stirred.set()
            self._signal(Comm.announce_leave, reason)

    def abort(self, reason: str) -> None:
        self._reason = self._reason or reason
        self.aborted.set()
        self._signal(Comm.abort, reason)

    def _signal(self, call: Callable[[Comm, str], None], reason: str) -> None:
        """These calls wait for no peer, so the event loop may make them."""
        if comm := self._seat.latest():
            with contextlib.suppress(Error):
                call(comm, reason)

    def _main(self) -> bytes | Failure:
        _current.set(self)
        _worker_cvar.set(self.worker)  # for get_worker
        try:
            result: bytes = cloudpickle.dumps(self._call())
        except BaseException as error:
            # After a loss, the messages that the others wait for will not come either.
            self._signal(Comm.abort, summarize(error))
            return Failure.of(error)
        return result

    def _call(self) -> Any:
        order = self._order
        if order.ticket:
            self._seat.join(order, self.aborted)
        self._check()
        comm = self._seat.comm
        assert comm is not None
        if self.leaving:  # perhaps since before there was anyone to tell
            comm.announce_leave(self.leaving)
        function, args = pickle.loads(order.call)
        if order.keys is not None:
            args = (self._stage(order.keys), *args)
        # No function begins unless all can, and an earlier run has left the job in order.
        comm.barrier()
        self._began = True
        result = function(comm, *args)
        return asyncio.run(result) if inspect.iscoroutine(result) else result

    def _stage(self, keys: dict[int, Any]) -> dict[int, Any]:
        work = asyncio.run_coroutine_threadsafe(fetch(self.worker, set(keys.values())), self._loop)
        try:
            values = self._await(work)
        finally:
            work.cancel()
        return {number: values[key] for number, key in keys.items()}

    def _await(self, work: concurrent.futures.Future[T]) -> T:
        while not concurrent.futures.wait([work], SLICE).done:
            self._check()
        return work.result()

    def _check(self) -> None:
        if self.aborted.is_set():
            raise AbortedError(f"the run was aborted: {self._reason}")
