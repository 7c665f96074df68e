"""The loop of a computation that outlives its workers: stage, run, recover, and again."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

from distributed import Client, Future, KilledWorker

from gocomm._errors import PeerUnavailableError, summarize
from gocomm.dask._cluster import Member, ask_scheduler, is_live, live_client, members
from gocomm.dask._execution import Job, Loss, Outcome, is_consequence, pack_call
from gocomm.dask._protocol import UnstagedError, patience
from gocomm.dask._staging import keys_by_rank, locate, place

logger = logging.getLogger("gocomm.dask")


class Retry:
    """Runs a function over all of some partitions, on whichever workers there are.

    what names the computation in messages. With anchors, only the workers that hold one
    of the first so many partitions take part, ranked by the first that they are given.
    Its coroutines must run on the client's event loop.
    """

    def __init__(
        self,
        client: Client,
        what: str,
        futures: Sequence[Future[Any]],
        *,
        retries: int = 3,
        anchors: int | None = None,
    ) -> None:
        self._client = live_client(client)
        self._what = what
        self._futures = futures
        self._retries = retries
        self._anchors = anchors
        self._spent = 0
        self._members: list[Member] = []
        self._placement: list[list[int]] = []  # the partitions of each rank
        self._losses: list[Loss] = []

    def replace(self, futures: Sequence[Future[Any]], anchors: int) -> None:
        """Use other partitions from the next stage on. The budget and the losses carry over."""
        self._futures, self._anchors = futures, anchors

    async def stage(self) -> list[str]:
        """Wait for the partitions, choose the workers, and return their addresses by rank."""
        try:
            await self._candidates()
            holders = await locate(self._client, self._futures)
            chosen = await self._candidates()
        except Exception as error:
            if not self._losses or not is_live(self._client):
                raise
            own = isinstance(error, (PeerUnavailableError, KilledWorker))
            why = str(error) if own else f"recomputing a partition raised {summarize(error)}"
            raise self._losses[-1].error(f"{self._what} cannot go on, as {why}. ") from error
        if self._anchors is not None:
            holding = {address for held in holders[: self._anchors] for address in held}
            chosen = [m for m in chosen if m.address in holding] or chosen[: self._anchors or 1]
        while True:
            addresses = [member.address for member in chosen]
            self._placement = place(holders[: self._anchors], addresses)
            # Partitions with several copies can leave one of their holders with none.
            if self._anchors is None or all(self._placement) or not any(self._placement):
                break
            chosen = [member for member, numbers in zip(chosen, self._placement) if numbers]
        if self._anchors is not None:
            # Ports are random, so ranks in the order of the addresses would not be repeatable.
            ranked = sorted(zip(self._placement, chosen))
            self._placement, chosen = [n for n, _ in ranked], [member for _, member in ranked]
            addresses = [member.address for member in chosen]
            for numbers, more in zip(self._placement, place(holders[self._anchors :], addresses)):
                numbers.extend(self._anchors + number for number in more)
        self._members = chosen
        return addresses

    async def _candidates(self) -> list[Member]:
        """A nanny takes a moment to restart its worker, and an adaptive cluster to start one."""
        deadline = time.monotonic() + patience()
        while True:
            found = await members(self._client)
            # One that announced its leave may still be listed, or have been told to stay.
            leavers = {loss.member for loss in self._losses}
            if found:
                return [member for member in found if member not in leavers] or found
            if time.monotonic() > deadline:
                raise PeerUnavailableError(f"there has been no Dask worker for {patience():g} s")
            await asyncio.sleep(0.1)

    async def run(
        self,
        function: Callable[..., Any],
        *args: Any,
        on_message: Callable[[int, Any], object] | None = None,
    ) -> Outcome:
        """Call function(comm, partitions by number, *args) as staged, in a job of its own.

        on_message(rank, message) gets what the function gives to current_run().tell.
        """
        packed = pack_call(function, args)
        job = Job(self._client, self._members)
        try:
            return await job.run(packed, keys_by_rank(self._futures, self._placement), on_message)
        finally:
            job.release("its run has ended")

    async def recover(self, outcome: Outcome) -> None:
        """Prepare for another attempt, or raise if there is to be none."""
        error = outcome.error
        self._losses += outcome.losses
        for loss in outcome.losses:
            if not loss.announced:  # a frozen worker would keep its partitions
                await ask_scheduler(self._client, "gocomm_remove", **loss.member._asdict())
        # Where there is no other worker, one that announced its leave is tried until it goes.
        leavers = {loss.member for loss in self._losses if loss.announced}
        sudden = [loss for loss in outcome.losses if loss.member not in leavers]
        if error is not None and not isinstance(error, UnstagedError):
            if not is_consequence(error):
                raise error
            if sudden or not outcome.losses:
                self._spent += 1
        if self._spent > self._retries:
            context = f"{self._what} has no retry left (of {self._retries}). "
            if sudden:
                raise sudden[0].error(context) from None
            raise PeerUnavailableError(f"{context}{error}") from error
        causes: Sequence[object] = outcome.losses or [error]
        for cause in filter(None, causes):
            logger.warning("%s; %s goes on with the workers that remain", cause, self._what)
