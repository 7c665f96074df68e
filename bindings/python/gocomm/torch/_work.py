"""PyTorch's Work and Future, over gocomm's requests."""

from __future__ import annotations

import contextlib
import datetime
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from gocomm._calls import Request
from gocomm._errors import Error

Finish = Callable[[], object]


class Completer:
    """Completes a group's futures, in the order in which they were asked for.

    PyTorch waits for a future in C++, so some thread has to wait for the request.
    """

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Finish | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    def add(self, complete: Finish) -> None:
        if self._thread is threading.current_thread():  # a callback, which may wait for it
            complete()
            return
        with self._lock:
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="gocomm work", daemon=True)
                self._thread.start()
        self._queue.put(complete)

    def _run(self) -> None:
        while complete := self._queue.get():
            complete()
            del complete  # and with it the tensors

    def stop(self) -> None:
        """The requests must have ended. A thread inside PyTorch at exit aborts the process."""
        self._queue.put(None)
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()


class Unfinished:
    """A group's collectives whose results wait to be copied to the caller's tensors.

    Gloo's barrier ends the calls before it, so programs drop their Work and rely on that.
    """

    def __init__(self) -> None:
        self._works: dict[Work, None] = {}

    def add(self, work: Work) -> None:
        for oldest in list(self._works):  # or those that were dropped would pile up
            if not oldest.is_completed():
                break
        self._works[work] = None

    def discard(self, work: Work) -> None:
        self._works.pop(work, None)

    def waits(self) -> list[Finish]:
        """As a Work's copies, which run from the last."""
        return [work.wait for work in reversed(list(self._works))]


class Work(dist.Work):  # type: ignore[misc]
    """Some requests, and the copies that bring their results to the caller's tensors."""

    def __init__(
        self,
        group: Any,
        requests: Sequence[Request],
        tensors: Sequence[torch.Tensor],
        copies: Sequence[Finish] = (),
        source: Callable[[], int] | None = None,
        ordered: bool = True,
    ) -> None:
        super().__init__()
        self._group, self._requests, self._tensors = group, requests, list(tensors)
        self._copies, self._source, self._ordered = list(copies), source, ordered
        self._future: Any = None
        self._lock = threading.RLock()
        if self._copies and ordered:
            group._unfinished.add(self)

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        """A timeout here leaves the call pending."""
        limit = timeout.total_seconds() if timeout else None
        try:
            for request in self._requests:
                request.wait(limit)
        except Error as error:
            if request.done():
                self._group._explain(error)
                self._group._unfinished.discard(self)
            raise
        with self._lock:
            while self._copies:
                self._copies[-1]()
                self._copies.pop()
                self._group._unfinished.discard(self)
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        if not all(request.done() for request in self._requests):
            return False
        with contextlib.suppress(Error):
            self.wait()
        return True

    def exception(self) -> Error | None:
        try:
            if self.is_completed():
                self.wait()
        except Error as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._tensors

    def source_rank(self) -> int:
        self.wait()
        return self._source() if self._source else -1

    _source_rank = source_rank

    def get_future(self) -> Any:
        with self._lock:
            if self._future is not None:
                return self._future
            devices = list({tensor.device for tensor in self._tensors if tensor.is_cuda})
            ended = torch.futures.Future(devices=devices)
            # Only an exception in a callback marks a future as failed for C++.
            # DistributedDataParallel would take that of set_exception for a tensor, and crash.
            self._future = ended.then(lambda _: self.result())

        def complete() -> None:
            with contextlib.suppress(Exception):  # the callback meets it again
                self.wait()
            ended.set_result(None)

        if self.is_completed():
            complete()
        elif self._ordered:
            self._group._completer.add(complete)
        else:  # a message may end long after later calls
            threading.Thread(target=complete, name="gocomm work", daemon=True).start()
        return self._future
