"""Follows one run from the client, until every rank has ended or is known to be lost.

A worker is lost if its connection to the scheduler closes, or if it is silent and another
rank finds it gone. Silence alone proves nothing: the function may be holding the GIL.
"""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import pickle
import time
import uuid
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import cloudpickle
from distributed import Client

from gocomm._errors import (
    AbortedError,
    BrokenCommError,
    Error,
    ExcludedError,
    InvalidArgumentError,
    PeerLeftError,
    PeerRestartedError,
    PeerUnavailableError,
    WrongTypeError,
    summarize,
)
from gocomm.dask._cluster import GoneError, Member, call, call_within, live_client
from gocomm.dask._protocol import HOLD, News, Order, patience

_SILENCE = 3 * HOLD  # seconds without an answer after which the other ranks are asked
_WIND_DOWN = 5.0  # seconds that the ranks of a failed run get to end
_TICK = 0.25

_releases: set[asyncio.Future[Any]] = set()


@dataclass(frozen=True)
class Loss:
    """A worker that went during a run, or announced that it would."""

    member: Member
    rank: int
    reason: str
    announced: bool
    kind: type[Error] = PeerUnavailableError

    @property
    def address(self) -> str:
        return self.member.address

    def __str__(self) -> str:
        verb = "is leaving" if self.announced else "was lost"
        return f"Dask worker {self.address} (rank {self.rank}) {verb}: {self.reason}"

    def error(self, context: str = "") -> Error:
        return (PeerLeftError if self.announced else self.kind)(f"{context}{self}", self.rank)


@dataclass
class Outcome:
    """error is the first cause, or None if every rank has a result."""

    results: dict[int, Any] = field(default_factory=dict)
    error: Exception | None = None
    losses: list[Loss] = field(default_factory=list)
    began: bool = False  # some rank has called the function


def is_consequence(error: BaseException) -> bool:
    """Say whether it tells only that the communicator broke."""
    return isinstance(error, (BrokenCommError, ExcludedError))


def pack_call(function: Callable[..., Any], args: Sequence[Any]) -> bytes:
    if not callable(function):
        raise WrongTypeError(f"fn must be callable, not {type(function).__name__}")
    try:
        return bytes(cloudpickle.dumps((function, args)))
    except Exception as error:
        raise InvalidArgumentError(
            f"the function or its arguments cannot be pickled: {summarize(error)}"
        ) from error


def _is_loopback(member: Member) -> bool:
    url = urlsplit(member.address)
    try:
        return url.scheme == "inproc" or ipaddress.ip_address(url.hostname or "").is_loopback
    except ValueError:
        return url.hostname == "localhost"


class Job:
    """A gocomm job on some workers. Its first run forms it."""

    def __init__(self, client: Client, members: Sequence[Member]) -> None:
        self.client = client
        self.members = list(members)
        self.id = uuid.uuid4().hex
        self.formed = False
        self.released: str | None = None  # the reason
        self.unreachable: set[int] = set()

    async def run(
        self,
        packed: bytes,
        keys: list[dict[int, Any]] | None,
        on_message: Callable[[int, Any], object] | None = None,
    ) -> Outcome:
        """After any outcome but a clean one, the job is good only for release."""
        try:
            return await _Execution(self, packed, keys, on_message).follow()
        except BaseException as error:
            self.release(f"its caller gave up: {summarize(error)}")
            raise

    def release(self, reason: str = "its comms were closed") -> asyncio.Future[Any]:
        """Free it on every worker, aborting its run. That goes on if nobody awaits it."""

        async def free(rank: int) -> None:
            # The scheduler delivers the request even if the client stops waiting.
            seconds = _TICK if rank in self.unreachable else _WIND_DOWN
            with contextlib.suppress(GoneError, Error):
                await call_within(
                    seconds, self.client, self.members[rank], "release", self.id, reason
                )

        ranks = () if self.released else range(len(self.members))
        self.released = self.released or reason
        done = asyncio.gather(*map(free, ranks))
        _releases.add(done)
        done.add_done_callback(_releases.discard)
        return asyncio.shield(done)


class _Execution:
    def __init__(
        self,
        job: Job,
        packed: bytes,
        keys: list[dict[int, Any]] | None,
        on_message: Callable[[int, Any], object] | None,
    ) -> None:
        self._job = job
        self._packed = packed
        self._keys = keys
        self._on_message = on_message
        self._ranks = range(len(job.members))
        self._interface = "127.0.0.1" if all(map(_is_loopback, job.members)) else None
        self._outcome = Outcome()
        self._heard = dict.fromkeys(self._ranks, time.monotonic())
        self._pending = set(self._ranks)
        self._errors: list[Exception] = []  # in the order of their arrival
        self._leaving: dict[int, str] = {}
        self._lost: dict[int, Loss] = {}
        self._probes: dict[int, asyncio.Future[Any]] = {}
        self._turn = 0
        self._tasks: set[asyncio.Future[Any]] = set()

    async def follow(self) -> Outcome:
        try:
            await self._begin()
            await self._watch()
        finally:
            for task in self._tasks:
                task.cancel()
                if task.done() and not task.cancelled():
                    task.exception()  # another has been raised in its place
        return self._conclude()

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Future[Any]:
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        return task

    async def _ask(self, rank: int, seconds: float, method: str, *args: object) -> Any:
        job = self._job
        return await call_within(seconds, job.client, job.members[rank], method, *args)

    async def _begin(self) -> None:
        job, size, ticket = self._job, len(self._ranks), None
        if not job.formed:
            # All are asked, so that those of a host that has vanished are found in one attempt.
            ticket, *_ = await asyncio.gather(
                self._spawn(self._open(0, "host", job.id, job.client.id, size, self._interface)),
                *(self._spawn(self._open(rank, "greet")) for rank in self._ranks[1:]),
            )
            if self._lost:
                self._pending.clear()
                return
            job.formed = True
        for rank in self._ranks:
            keys = None if self._keys is None else self._keys[rank]
            settings = self._interface, patience(), self._packed, keys
            self._spawn(self._attend(Order(job.id, job.client.id, rank, size, ticket, *settings)))

    async def _open(self, rank: int, method: str, *args: object) -> Any:
        try:
            return await self._ask(rank, patience(), method, *args)
        except GoneError as gone:
            self._lose(rank, gone.kind(str(gone)))
            return None

    async def _attend(self, order: Order) -> None:
        rank, job = order.rank, self._job
        try:
            await self._ask(rank, patience(), "start", order)
            while rank in self._pending:
                self._heard[rank] = time.monotonic()
                self._read(rank, await call(job.client, job.members[rank], "poll", job.id))
        except GoneError as gone:
            # A neighbour knows more, such as the signal.
            self._heard[rank] = -_SILENCE
            error = await self._probe(rank) or gone.kind(str(gone))
            self._lose(rank, gone.kind(str(error)) if gone.kind is PeerRestartedError else error)
        except AbortedError as error:  # the job was freed there, under the run
            if rank in self._leaving:
                self._lose(rank, error)
            else:
                self._fail(rank, error)

    def _read(self, rank: int, news: News) -> None:
        if rank not in self._pending:
            return
        self._outcome.began |= news.began
        if news.leaving:
            self._leaving[rank] = news.leaving
        for message in news.messages:
            if self._on_message:
                self._on_message(rank, pickle.loads(message))
        if news.failure:
            where = f"Dask worker {self._job.members[rank].address}, rank {rank}"
            self._fail(rank, news.failure.revive(where))
        elif news.result is not None:
            self._outcome.results[rank] = pickle.loads(news.result)
            self._pending.discard(rank)

    def _fail(self, rank: int, error: Exception) -> None:
        self._errors.append(error)
        self._pending.discard(rank)

    def _lose(self, rank: int, error: Error) -> None:
        if rank in self._pending:
            reason = self._leaving.get(rank) or str(error).rpartition(" failed: ")[2]
            announced = rank in self._leaving or isinstance(error, PeerLeftError)
            self._lost[rank] = Loss(self._job.members[rank], rank, reason, announced, type(error))
            self._job.unreachable.add(rank)
            self._pending.discard(rank)

    def _is_silent(self, rank: int) -> bool:
        return rank in self._pending and time.monotonic() - self._heard[rank] > _SILENCE

    async def _probe(self, rank: int) -> Error | None:
        """Ask one of the others, each in its turn, whether that rank is gone."""
        others = [
            other
            for other in self._ranks
            if other != rank and other not in self._lost and not self._is_silent(other)
        ]
        if not others:
            return None
        witness = others[self._turn % len(others)]
        try:
            error: Error | None = await self._ask(witness, 2 * HOLD, "probe", self._job.id, rank)
        except (GoneError, AbortedError):
            self._turn += 1
            return None
        return error

    async def _investigate(self, rank: int) -> None:
        while self._is_silent(rank):
            if (error := await self._probe(rank)) and self._is_silent(rank):
                self._lose(rank, error)
            else:
                await asyncio.sleep(_TICK)

    async def _abort(self, rank: int, reason: str) -> None:
        with contextlib.suppress(GoneError):
            await self._ask(rank, _WIND_DOWN, "abort", self._job.id, reason)

    async def _watch(self) -> None:
        deadline = None
        while self._pending and (deadline is None or time.monotonic() < deadline):
            done, _ = await asyncio.wait(
                self._tasks, timeout=_TICK, return_when=asyncio.FIRST_COMPLETED
            )
            for task in done:
                self._tasks.remove(task)
                task.result()
            live_client(self._job.client)
            if self._job.released:
                raise AbortedError(f"the run was aborted: {self._job.released}")
            for rank in filter(self._is_silent, self._ranks):
                if rank not in self._probes or self._probes[rank].done():
                    self._probes[rank] = self._spawn(self._investigate(rank))
            if deadline is None and (cause := self._cause()):
                deadline = time.monotonic() + _WIND_DOWN
                for rank in self._pending:
                    self._spawn(self._abort(rank, summarize(cause)))
        self._job.unreachable.update(filter(self._is_silent, self._ranks))

    def _cause(self) -> Exception | None:
        """A loss comes first: whatever the others raise, they may raise because of it."""
        for loss in self._lost.values():
            return loss.error()
        ranked = sorted(self._errors, key=lambda e: (is_consequence(e), type(e) is AbortedError))
        if ranked and type(ranked[0]) in (AbortedError, PeerLeftError):
            # A worker whose time is up aborts its run, and may report that before it goes.
            for loss in self._leaves():
                return loss.error()
        return ranked[0] if ranked else None

    def _leaves(self) -> list[Loss]:
        return [
            Loss(self._job.members[rank], rank, reason, announced=True)
            for rank, reason in self._leaving.items()
            if rank not in self._lost
        ]

    def _conclude(self) -> Outcome:
        self._outcome.error = self._cause()
        self._outcome.losses = [*self._lost.values(), *self._leaves()]
        return self._outcome
