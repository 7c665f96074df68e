"""On a worker: one rank's part in one attempt."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gocomm._comm import Comm
from gocomm._errors import AbortedError, PeerUnavailableError
from gocomm._training import tables
from gocomm._training.child import Child, Hangup
from gocomm._training.rounds import Attempt, Checkpoint, Seat
from gocomm.dask._run import current_run

POLL_SECONDS = 0.02
VERDICT_SECONDS = 2.0  # for gocomm to name the cause, after a library's own connection broke


@dataclass(frozen=True)
class Ending:
    """What a rank returns. With no field, it has nothing to add."""

    result: bytes | None = None  # from rank 0, when all rounds are done
    drop: list[int] | None = None  # these empty partitions leave some rank without a row
    move: list[int] | None = None  # these partitions are too small to be a rank's


class Reporter:
    """The Listener of a rank on a worker."""

    def __init__(self) -> None:
        self.run = current_run()

    def leaving(self) -> bool:
        return bool(self.run.leaving)

    def advance(self, rounds: int) -> None:
        self.run.tell(rounds, topic="rounds")

    def keep(self, checkpoint: Checkpoint) -> None:
        self.run.tell(checkpoint, topic="checkpoint")

    def say(self, line: str) -> None:
        self.run.tell(line)


def run_rank(comm: Comm, parts: Mapping[int, tables.Part], attempt: Attempt) -> Ending:
    survey = tables.survey(comm, parts, attempt.tables)
    if survey.idle_rank:  # LightGBM refuses to train without a row, and XGBoost may go wrong
        return Ending(drop=survey.empty)
    if thin := survey.of_thin_ranks(attempt.enough_rows):
        return Ending(move=thin)
    reporter = Reporter()
    worker = reporter.run.worker
    seat = Seat(comm.rank, comm.size, worker.state.nthreads, survey.categories)
    return Ending(attempt.train(comm, parts, attempt, seat, reporter))


def train_lightgbm(*args: Any) -> bytes | None:
    """Its collectives are gocomm's, which fail cleanly, so it runs in the worker."""
    from gocomm._training.lightgbm_rank import train

    return train(*args)


def train_xgboost(
    comm: Comm, parts: Mapping[int, tables.Part], attempt: Attempt, seat: Seat, reporter: Reporter
) -> bytes | None:
    """Nothing but a kill is sure to get XGBoost out of its collectives, so it runs in a child.

    The worker itself never imports it.
    """
    worker = reporter.run.worker
    columns = [column for _, table in parts.values() for column in table.values()]
    preload = ["pandas"] if any(map(tables.is_pandas, columns)) else []
    preload += ["sklearn.metrics"] if b"sklearn" in attempt.plan else []
    with contextlib.closing(Child("gocomm._training.xgboost_rank", preload)) as child:
        try:
            # The ranks of XGBoost's own Dask module are in this order, which affects the model.
            place = f"[{worker.name}]:{worker.address}"
            child.send((attempt.plan, attempt.checkpoint, attempt.every, seat, worker.ip, place))
            child.send(dict(parts))
            tracker = _follow(child, reporter) if comm.rank == 0 else None
            child.send(comm.broadcast_object(tracker))
            result: bytes | None = _follow(child, reporter, relay_leave=True)
        except Hangup:
            raise PeerUnavailableError(
                f"the XGBoost process of worker {worker.address} is gone: {child.fate()}", comm.rank
            ) from None
        comm.barrier()  # the other children may still need this one's sockets
        return result


def _follow(child: Child, reporter: Reporter, relay_leave: bool = False) -> Any:
    """Pass the child's reports on until it answers."""
    while True:
        if reporter.run.aborted.is_set():
            raise AbortedError("the attempt was given up")
        if relay_leave and reporter.leaving():
            child.send("leaving")
            relay_leave = False
        if not child.ready(POLL_SECONDS):
            continue
        kind, value = child.receive()
        if kind == "answer":
            return value
        if kind == "error":
            raise pickle.loads(value)
        if kind == "disconnected":
            reporter.run.aborted.wait(VERDICT_SECONDS)
            address = reporter.run.worker.address
            raise PeerUnavailableError(f"XGBoost on worker {address} lost a connection: {value}")
        getattr(reporter, kind)(value)
