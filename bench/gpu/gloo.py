"""Times all_reduce of a CUDA tensor through the PyTorch backend, beside Gloo. It takes 2 ranks."""

import os
import statistics
import time

import torch
import torch.distributed as dist

import gocomm.torch  # noqa: F401

SIZES = (1 << 10, 64 << 10, 1 << 20, 25 << 20)  # the last is DistributedDataParallel's bucket
SAMPLES = 21


def seconds(x: torch.Tensor, group: dist.ProcessGroup | None) -> float:
    x.fill_(1)
    torch.cuda.synchronize()
    dist.barrier()
    start = time.perf_counter()
    dist.all_reduce(x, group=group)
    torch.cuda.synchronize()
    elapsed = time.perf_counter() - start
    if not bool((x == dist.get_world_size()).all()):
        raise SystemExit(f"a wrong result at {x.nbytes} bytes")
    return elapsed


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gocomm", init_method="gocomm://")
    torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    groups = (None, dist.new_group(backend="gloo"))
    lines = [f"{'bytes':>12} {'gocomm, ms':>12} {'Gloo, ms':>12}"]
    for size in SIZES:
        x = torch.empty(size // 4, device="cuda")
        turns = [[seconds(x, group) for group in groups] for _ in range(1 + SAMPLES)]
        ours, theirs = (1e3 * statistics.median(times[1:]) for times in zip(*turns))
        lines.append(f"{size:12} {ours:12.2f} {theirs:12.2f}")
    if dist.get_rank() == 0:
        print(*lines, sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
