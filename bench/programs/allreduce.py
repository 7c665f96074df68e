"""allreduce.py gocomm|mpi4py|gloo SECONDS BYTES...

Times a float32 allreduce as data.c does, but in place, which is all that Gloo
offers. The timed calls sum zeros, which do not grow; the calls before and after
them sum real values, and are checked.
"""

from __future__ import annotations

import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

SAMPLES = 5


class Library(NamedTuple):
    rank: int
    size: int
    repeat: Callable[[Any, int], None]  # sums an array in place, so many times
    finalize: Callable[[], None]


def with_gocomm() -> Library:
    import gocomm

    comm = gocomm.init()

    def repeat(x: Any, times: int) -> None:
        for _ in range(times):
            comm.allreduce(x, out=x)

    return Library(comm.rank, comm.size, repeat, comm.finalize)


def with_mpi4py() -> Library:
    from mpi4py import MPI

    comm, in_place = MPI.COMM_WORLD, MPI.IN_PLACE

    def repeat(x: Any, times: int) -> None:
        for _ in range(times):
            comm.Allreduce(in_place, x)

    return Library(comm.rank, comm.size, repeat, MPI.Finalize)


def with_gloo() -> Library:
    import torch
    import torch.distributed as dist

    rank, size = int(os.environ["GOCOMM_RANK"]), int(os.environ["GOCOMM_SIZE"])
    store = "file://" + os.path.abspath("gloo-store")
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=size)

    def repeat(x: Any, times: int) -> None:
        tensor = torch.from_numpy(x)
        for _ in range(times):
            dist.all_reduce(tensor)

    return Library(rank, size, repeat, dist.destroy_process_group)


def batch(library: Library, x: Any, iterations: int) -> float:
    """Gives every rank the time of the slowest."""
    times = np.zeros(library.size, np.float32)
    library.repeat(times, 1)  # as a barrier
    start = time.perf_counter()
    library.repeat(x, iterations)
    times[library.rank] = time.perf_counter() - start
    library.repeat(times, 1)
    return float(times.max())


def check(library: Library, x: Any) -> None:
    pattern = np.arange(len(x)) % 1021
    x += pattern + library.rank
    library.repeat(x, 1)
    if not np.array_equal(x, pattern * library.size + sum(range(library.size))):
        sys.exit(f"wrong result: allreduce of {x.nbytes} bytes")
    x.fill(0)


def measure(library: Library, size: int, seconds: float) -> float:
    x = np.zeros(size // 4, np.float32)
    check(library, x)
    iterations = 1
    times: list[float] = []
    while len(times) < SAMPLES:
        elapsed = batch(library, x, iterations)
        growth = seconds / SAMPLES / elapsed
        if growth < (4 if times else 1.5):
            times.append(elapsed / iterations)
        else:
            iterations, times = 1 + int(iterations * min(growth, 16)), []
    check(library, x)
    return statistics.median(times)


def main() -> None:
    name, seconds, *sizes = sys.argv[1:]
    library = {"gocomm": with_gocomm, "mpi4py": with_mpi4py, "gloo": with_gloo}[name]()
    cpus = sorted(os.sched_getaffinity(0))
    if "BENCH_PIN" in os.environ and library.size <= len(cpus):
        os.sched_setaffinity(0, {cpus[library.rank]})
    for size in sizes:
        result = measure(library, int(size), float(seconds))
        if library.rank == 0:
            print(f"result allreduce:{size} {result}", flush=True)
    library.finalize()


if __name__ == "__main__":
    main()
