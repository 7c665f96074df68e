"""Exchange keys, check health and allreduce.

Run it with: gocomm run -n 4 -- python3 examples/hello.py
"""

import sys
from array import array

import gocomm


def show(what: str, got: object, expected: object) -> None:
    if got != expected:
        sys.exit(f"{what}: got {got!r}, but expected {expected!r}")
    print(f"{what}: {got!r} (checked)")


with gocomm.init() as comm:
    rank, size = comm.rank, comm.size
    left = (rank - 1) % size

    # A collecting fence brings every committed key into every cache.
    comm.put("greeting", f"hello from rank {rank}")
    comm.commit()
    comm.fence(collect=True)
    greeting = comm.get(left, "greeting", cached=True)
    show("key", greeting.decode(), f"hello from rank {left}")

    # A later key needs no fence: get waits until its owner commits it.
    if rank == 0:
        comm.put("late", "worth the wait")
        comm.commit()
    show("late key", comm.get(0, "late").decode(), "worth the wait")

    comm.check_peer_health(left)  # raises unless that very process answers
    peer = comm.peer(left)
    print(f"rank {left} is healthy: pid {peer.pid}, over {peer.transport}")

    # NumPy arrays and tensors work in the same way.
    total = comm.allreduce(array("d", [1, rank]))
    show("allreduce", list(total), [size, size * (size - 1) / 2])
