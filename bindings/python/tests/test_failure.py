"""Lost, frozen, leaving and joining ranks; events, agreement and reform."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gocomm
from ranks import KILLED, die, post, reach, results


def members(comm):
    return comm.allgather(np.array(comm.peer(comm.rank).member)).tolist()


def sum_until(comm, kind):
    """Run checked sums until one fails, and return its error."""
    with pytest.raises(kind) as caught:
        while True:
            assert comm.allreduce(np.ones(1000)).tolist() == [comm.size] * 1000
            post(f"{comm.rank} runs")
    return caught.value


def running(size):
    reach(*[f"{rank} runs" for rank in range(size)])


def event_of(comm, kind):
    while (event := comm.next_event()).kind != kind:
        pass
    return event


@pytest.mark.parametrize("victim", [0, 2])
def test_survivors_name_a_killed_rank_and_reform(data_job, victim):
    def rank(old):
        old.put("mine", str(old.rank))
        old.commit()
        error = sum_until(old, gocomm.PeerUnavailableError)
        event = event_of(old, "failed")
        assert (error.rank, event.rank, event.epoch) == (victim, victim, 0)
        assert old.agree(2**64 - 1 - 2**old.rank) == 2**64 - 16 + 2**victim
        comm = old.reform()
        with pytest.raises(gocomm.InvalidArgumentError, match="replaced by epoch 1"):
            old.barrier()
        assert [int(comm.get(r, "mine")) for r in range(3)] == members(comm)
        return str(error), (comm.epoch, members(comm))

    ranks = data_job.start(4, rank)
    running(4)
    data_job.rendezvous.stop()
    pid = ranks[victim].pid
    ranks.pop(victim).signal(signal.SIGKILL)
    for message, view in results(ranks):
        assert f"rank {victim} " in message
        assert f"pid {pid}" in message
        assert view == (1, [r for r in range(4) if r != victim])


def test_a_frozen_rank_is_named_and_then_excluded(data_job):
    def rank(comm):
        error = sum_until(comm, gocomm.Error)
        if comm.rank == 1:
            with pytest.raises(gocomm.ExcludedError):
                comm.reform()
            return post("excluded")
        assert (type(error), error.rank) == (gocomm.PeerUnavailableError, 1)
        comm = comm.reform()
        comm.barrier()
        post("reformed")
        reach("excluded")
        return members(comm)

    ranks = data_job.start(3, rank, failure_timeout=1.5)
    running(3)
    ranks[1].signal(signal.SIGSTOP)
    reach("reformed")
    ranks[1].signal(signal.SIGCONT)
    assert results(ranks) == [[0, 2], None, [0, 2]]


def test_without_a_quorum_only_force_goes_on(job):
    def rank(comm):
        sum_until(comm, gocomm.PeerUnavailableError)
        with pytest.raises(gocomm.NoQuorumError):
            comm.reform()
        return members(comm.reform(force=True))

    ranks = job.start(2, rank, failure_timeout=1)
    running(2)
    ranks[0].signal(signal.SIGSTOP)
    assert ranks[1].result() == [1]


def test_a_rank_leaves(data_job):
    def rank(comm):
        post(str(comm.rank))
        if comm.rank == 1:
            reach("0", "2")
            return comm.leave("done for today")
        error = sum_until(comm, gocomm.PeerLeftError)
        assert "done for today" in str(error)
        assert event_of(comm, "left").rank == error.rank == 1
        return members(comm.reform())

    assert data_job.run(3, rank) == [[0, 2], None, [0, 2]]


def test_sigterm_announces_the_leave_even_inside_a_call(data_job):
    def rank(comm):
        post(str(comm.rank))
        if comm.rank != 1:  # which waits in the sum meanwhile
            event = comm.next_event()
            assert (event.kind, event.rank) == ("leaving", 1)
            assert "SIGTERM" in event.message
        assert comm.allreduce(b"\1") == b"\3"
        post(f"{comm.rank} summed")
        reach("0 summed", "1 summed", "2 summed")
        if comm.rank == 1:
            with pytest.raises(gocomm.ExcludedError):
                comm.reform()
            return "saved"
        return members(comm.reform())

    ranks = data_job.start(3, rank, leave_on_sigterm=True)
    reach("0", "1", "2")
    ranks[1].signal(signal.SIGTERM)
    assert results(ranks) == [[0, 2], "saved", [0, 2]]


def test_the_sigterm_handler_follows_reform_and_is_put_back(job):
    def process():
        def own(*_):
            post("own handler")

        signal.signal(signal.SIGTERM, own)
        with gocomm.init(leave_on_sigterm=True) as comm:
            gocomm.init(leave_on_sigterm=True).finalize()
            comm = comm.reform()
            signal.raise_signal(signal.SIGTERM)
            assert event_of(comm, "leaving").epoch == 1
        assert signal.getsignal(signal.SIGTERM) is own
        assert not os.path.exists("own handler")

        with ThreadPoolExecutor() as pool:
            with pytest.raises(gocomm.InvalidArgumentError, match="main thread"):
                pool.submit(gocomm.init, leave_on_sigterm=True).result()
            pool.submit(gocomm.init(leave_on_sigterm=True).finalize).result()
        signal.raise_signal(signal.SIGTERM)
        reach("own handler")

    job.spawn(process).result()


def test_a_healthy_job_grows(data_job):
    def member(comm):
        if comm.rank == 0:
            post("started")
            event_of(comm, "joiner")
        else:
            sum_until(comm, gocomm.AbortedError)
        return joiner(comm.reform(min_size=3))

    def joiner(comm):
        return comm.rank, comm.epoch, members(comm)

    ranks = data_job.start(2, member)
    reach("started")
    ranks.append(data_job.add(None, joiner, size=None))
    assert results(ranks) == [(rank, 1, [0, 1, 2]) for rank in range(3)]


def test_an_exception_in_the_block_reaches_the_peers(data_job):
    def process(rank):
        if rank != 2:
            with gocomm.init(rank=rank, **settings) as comm:
                comm = comm.reform(min_size=3)
                post(str(rank))
                error = sum_until(comm, gocomm.AbortedError)
                return error.rank, str(error)
        with pytest.raises(ValueError, match="bad"), gocomm.init(rank=2, **settings) as comm:
            comm = comm.reform(min_size=3)
            reach("0", "1")
            raise ValueError("bad\0 \udcff batch")
        return repr(comm)

    settings = data_job.meet(3)
    *peers, thrower = results([data_job.spawn(lambda r=r: process(r)) for r in range(3)])
    assert thrower == "<gocomm.Comm rank 2 of 3, epoch 1, finalized>"
    for rank, message in peers:
        assert rank == 2
        assert "rank 2" in message
        assert r"aborted: ValueError: bad\x00 \udcff batch" in message


def test_a_clean_exit_from_the_block_is_no_abort(job):
    def process():
        with pytest.raises(SystemExit), gocomm.init(rank=0, **settings) as comm:
            comm.send(b"bye", 1)
            sys.exit(0)

    def peer(comm):
        with pytest.raises(gocomm.PeerLeftError):
            comm.recv(0, tag=1)
        return comm.recv(0)

    settings = job.meet(2)
    assert results([job.spawn(process), job.add(1, peer)]) == [None, b"bye"]


def test_a_rank_that_aborts_stays_a_member(data_job):
    def rank(comm):
        if comm.rank == 1:
            comm.abort("try again")
        error = sum_until(comm, gocomm.AbortedError)
        return error.rank, "try again" in str(error), members(comm.reform())

    assert data_job.run(3, rank) == [(1, True, [0, 1, 2])] * 3


def test_a_rank_is_lost_while_the_others_reform(job):
    def rank(comm):
        post(str(comm.rank))
        if comm.rank == 0:
            reach("1", "2")
            sum_until(comm, gocomm.AbortedError)
            die()
        return members(comm.reform())

    assert job.run(3, rank) == [KILLED, [1, 2], [1, 2]]


def test_user_events(job):
    def rank(comm):
        with pytest.raises(gocomm.NotFoundError):
            comm.next_event(wait=False)
        with pytest.raises(gocomm.TimeoutError):
            comm.next_event(timeout=0)
        comm.barrier()
        if comm.rank == 0:
            comm.notify(b"nobody", [])
            comm.notify(b"a\0ll")
            comm.notify("", ranks=[2])
        events = [comm.next_event() for _ in range(comm.rank)]
        comm.barrier()
        return [(event.kind, event.rank, event.payload) for event in events]

    everyone = ("user", 0, b"a\0ll")
    assert job.run(3, rank) == [[], [everyone], [everyone, ("user", 0, b"")]]


def test_the_event_queue_says_when_it_overflowed(comm):
    for _ in range(20_000):
        comm.notify(b"x", [0])
    assert any(character.isdigit() for character in event_of(comm, "overflow").message)


def test_one_process_holds_many_ranks(data_job):
    settings, sums = data_job.meet(3), []

    def rank(number):
        with gocomm.init(rank=number, **settings) as comm:
            sums.append(comm.allreduce(bytes([number])))

    threads = [threading.Thread(target=rank, args=[number]) for number in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sums == [b"\3"] * 3


def test_init_names_the_ranks_that_never_came(job):
    with pytest.raises(gocomm.TimeoutError, match=r"ranks 1, 2"):
        gocomm.init(rank=0, **{**job.meet(3), "timeout": 1})
