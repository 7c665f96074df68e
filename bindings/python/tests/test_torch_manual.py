"""The fragments of docs/torch.md run."""

import torch

from manual import fragment, run
from ranks import KILLED, die, results
from torches import import_once, spawn  # noqa: F401


def test_starting(job):
    code = fragment("torch.md", "gocomm://")

    def member(rank):
        network = torch.nn.Linear(1, 1, bias=False)
        model = run(code, network=network)["model"]  # whose hooks go with it
        model(torch.tensor([float(rank)])).backward()
        torch.distributed.destroy_process_group()
        return network.weight.grad.item()

    assert results(spawn(job, 2, member)) == [0.5, 0.5]


def test_going_on_without_a_rank(job):
    code = fragment("torch.md", "comm.reform(")

    def member(rank):
        import gocomm.torch  # noqa: F401

        def train(model):
            if rank == 2:
                die()
            model.zero_grad()
            model(torch.tensor([float(rank)])).backward()

        network = torch.nn.Linear(1, 1, bias=False)
        ddp = torch.nn.parallel.DistributedDataParallel
        run(code, dist=torch.distributed, DistributedDataParallel=ddp, network=network, train=train)
        return network.weight.grad.item()

    assert results(spawn(job, 3, member)) == [0.5, 0.5, KILLED]
