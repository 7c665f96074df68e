"""What only NVIDIA's own driver can show. It needs make test-gpu."""

import ctypes
import os
import sys

import pytest

import gocomm
from device_arrays import REAL
from ranks import command, results

pytestmark = pytest.mark.skipif(not REAL, reason="it needs a real GPU: see make test-gpu")


def shown_by_cuda():
    driver, count, uuid = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), (ctypes.c_ubyte * 16)()
    if driver.cuInit(0) == 0:
        assert driver.cuDeviceGetCount(ctypes.byref(count)) == 0
    for device in range(count.value):
        assert driver.cuDeviceGetUuid_v2(uuid, device) == 0
        yield bytes(uuid).hex()


def test_a_rank_lists_the_devices_that_cuda_shows(job):
    def lists(visible):
        if visible is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = visible
        with gocomm.init() as comm:
            listed = [device.uuid for device in comm.peer(0).devices]
        assert [uuid[4:].replace("-", "") for uuid in listed] == list(shown_by_cuda()), visible
        return listed

    first = job.spawn(lambda: lists(None)).result()[0]
    values = ["", "-1", "0", "0,", " 0", "+0", "00", "0x", "x", ",0", "0,0", "0,99", "99,0", "1,0"]
    values += [first, first[:9], first.upper(), first.lower(), f"{first},0", f"0,{first}"]
    values += [f"{first},{first}", first[:5], first[:13], first[:20]]
    results([job.spawn(lambda visible=visible: lists(visible)) for visible in values])


EXCHANGE = """
import gocomm, torch
x = torch.arange(12_000_001, device="cuda")
with gocomm.init(timeout=30) as comm:
    for turn in range(3):
        receive = comm.recv(1 - comm.rank, out=torch.zeros_like(x), async_op=True)
        comm.barrier()
        comm.send(x + turn, 1 - comm.rank)
        assert torch.equal(receive.wait(), x + turn)
        torch.cuda.empty_cache()  # the next tensors may have these addresses
    assert torch.equal(comm.allreduce(x), 2 * x)
"""


@pytest.mark.parametrize(
    "allocator", ["backend:native", "expandable_segments:True", "backend:cudaMallocAsync"]
)
def test_each_of_pytorchs_allocators(allocator):
    """They use cuMemAlloc, cuMemMap and a pool. With the second, a tensor spans mappings."""
    env = {**os.environ, "PYTORCH_CUDA_ALLOC_CONF": allocator}
    done = command("gocomm", "run", "-n", 2, "--", sys.executable, "-c", EXCHANGE, env=env)
    assert done.returncode == 0, done.stdout


def test_a_kernel_that_fails_is_named_and_is_no_failed_device(job):
    def work(comm):
        import torch

        x, beyond = torch.ones(1000, device="cuda"), torch.tensor([1000], device="cuda")
        comm.allreduce(x, out=x)
        if comm.rank == 0:
            x[beyond]  # an assertion in the kernel, which leaves the context unusable
            with pytest.raises(RuntimeError, match="device-side assert"):
                torch.cuda.synchronize()
            with pytest.raises(gocomm.SystemError, match="CUDA_ERROR_ASSERT"):
                comm.allreduce(x, out=x)
        assert comm.allgather_object(comm.rank) == [0, 1]
        with pytest.raises(gocomm.TimeoutError):
            comm.next_event(timeout=1)
        comm.check_peer_health(1 - comm.rank)
        comm.barrier()

    job.run(2, work)
