"""The fragments of docs/torch.md run."""

import os

import torch

from manual import fragment, run
from ranks import KILLED, die, results
from torches import import_once  # noqa: F401


def with_a_network(job, size, function):
    address = job.meet(size)["address"]

    def member(rank):
        os.environ.update(GOCOMM_ADDRESS=address, GOCOMM_RANK=str(rank))
        torch.manual_seed(0)
        return function(rank, torch.nn.Linear(1, 1, bias=False))

    return results([job.spawn(lambda rank=rank: member(rank)) for rank in range(size)])


def test_starting(job):
    code = fragment("torch.md", "gocomm://")

    def member(rank, network):
        model = run(code, network=network)["model"]  # whose hooks go with it
        model(torch.tensor([float(rank)])).backward()
        torch.distributed.destroy_process_group()
        return network.weight.grad.item()

    assert with_a_network(job, 2, member) == [0.5, 0.5]


def test_going_on_without_a_rank(job):
    code = fragment("torch.md", "comm.reform(")

    def member(rank, network):
        import gocomm.torch  # noqa: F401

        def train(model):
            if rank == 2:
                die()
            model.zero_grad()
            model(torch.tensor([float(rank)])).backward()

        ddp = torch.nn.parallel.DistributedDataParallel
        run(code, dist=torch.distributed, DistributedDataParallel=ddp, network=network, train=train)
        return network.weight.grad.item()

    assert with_a_network(job, 3, member) == [0.5, 0.5, KILLED]
