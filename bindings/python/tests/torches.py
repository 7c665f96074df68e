"""Runs a test's function in each rank of a PyTorch job."""

import datetime
import multiprocessing
import os

import pytest
import torch

from ranks import DEADLINE, results

dist = torch.distributed
TIMEOUT = datetime.timedelta(seconds=DEADLINE / 2)

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"


@pytest.fixture(scope="module", autouse=True)
def import_once():
    """Spares each rank seconds of imports, if no earlier test has started the fork server."""
    modules = ["cloudpickle", "pytest", "gocomm.torch", "torch._dynamo"]
    multiprocessing.set_forkserver_preload(modules)


def spawn(job, size, function, **variables):
    """Start function(rank) in the environment that a launcher would give."""
    variables.update(GOCOMM_ADDRESS=job.meet(size)["address"], GOCOMM_TRANSPORTS=job.transport)

    def member(rank):
        os.environ.update(variables, GOCOMM_RANK=str(rank))
        return function(rank)

    return [job.spawn(lambda rank=rank: member(rank)) for rank in range(size)]


def start(job, size, function, backend="gocomm", **variables):
    """Start function(rank) inside a default process group, which then ends well."""

    def member(rank):
        import gocomm.torch  # noqa: F401

        torch.distributed.init_process_group(backend, init_method="gocomm://", timeout=TIMEOUT)
        result = function(rank)
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
        return result

    return spawn(job, size, member, **variables)


def run(job, size, function, **options):
    return results(start(job, size, function, **options))
