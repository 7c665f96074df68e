"""tcpstore.py RANKS

The exchange of keys.c through PyTorch's TCPStore: set, then multi_get. The
ranks are forked after the import, which would otherwise take minutes.
"""

from __future__ import annotations

import multiprocessing
import os
import socket
import sys
import time

from torch.distributed import TCPStore

HOST = "127.0.0.1"


def value_of(rank: int) -> bytes:
    return rank.to_bytes(4, "little") * 75


def barrier(store: TCPStore, name: str, size: int) -> None:
    if store.add(name, 1) == size:
        store.set(f"{name}/open", "1")
    store.wait([f"{name}/open"])


def exchange(rank: int, size: int, port: int) -> None:
    keys = [f"endpoint/{peer}" for peer in range(size)]
    want = [value_of(peer) for peer in range(size)]
    store = TCPStore(HOST, port)
    store.multi_get(["warm"])
    barrier(store, "before", size)
    start = time.monotonic()
    store.set(keys[rank], want[rank])
    if store.multi_get(keys) != want:
        sys.exit("wrong result: multi_get")
    elapsed = time.monotonic() - start
    barrier(store, "after", size)
    os.write(1, f"result exchange {elapsed}\n".encode())


def main() -> None:
    size = int(sys.argv[1])
    listener = socket.create_server((HOST, 0), backlog=size)
    port = listener.getsockname()[1]
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=exchange, args=(rank, size, port)) for rank in range(size)]
    for process in ranks:
        process.start()
    server = TCPStore(HOST, port, is_master=True, master_listen_fd=listener.detach())
    server.set("warm", "1")
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))


if __name__ == "__main__":
    main()
