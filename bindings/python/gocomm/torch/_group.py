"""The process group: each of PyTorch's calls, as one of a communicator's."""

from __future__ import annotations

import datetime
from collections.abc import Callable, Sequence
from ctypes import byref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gocomm import _errors
from gocomm._arguments import integer
from gocomm._buffers import describe
from gocomm._calls import Request
from gocomm._comm import Comm
from gocomm._library import OPS, MessageStruct, lib, size_t
from gocomm._messages import ANY_SOURCE
from gocomm.torch import _jobs
from gocomm.torch._store import Store, in_seconds
from gocomm.torch._tensors import (
    copy_back,
    joined,
    only,
    operation,
    plain,
    readable,
    room_for,
    split_counts,
    writable,
)
from gocomm.torch._work import Completer, Finish, Unfinished, Work

Tensors = Sequence[Tensor]

_BREAKING = (_errors.BrokenCommError, _errors.TimeoutError, _errors.ExcludedError)


def _op(opts: Any, tensor: Tensor) -> str:
    """opts may be PyTorch's options, a bare operation, or nothing."""
    return operation(dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts), tensor)


def _root(opts: Any) -> int:
    return int(getattr(opts, "rootRank", opts or 0))


def _listed(tensors: Tensors | Tensor) -> Tensors:
    return [tensors] if isinstance(tensors, Tensor) else tensors


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    """members are the global ranks, or empty for the default group.

    With a store, comm is a part of that store's communicator. Otherwise it is a job of its own.
    Programs hold this object, so only PyTorch's own names are without an underscore.
    """

    supports_coalescing = supports_splitting = False

    def __init__(
        self, comm: Comm, timeout: float, members: list[int], store: Store | None = None
    ) -> None:
        super().__init__(comm.rank, comm.size)
        self._comm, self._completer, self._unfinished = comm, Completer(), Unfinished()
        self._timeout, self._members, self._store = timeout, members, store
        self._name = self._description = ""
        self._failure: str | None = None
        _jobs.closers[self] = self._begin_close

    # ---- What PyTorch asks of a group that has no C++ backend ----

    def getBackendName(self) -> str:
        return "gocomm"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _get_backend(self, device: torch.device) -> ProcessGroup:
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        """While it makes the group, PyTorch would take a device as proof of a C++ backend."""
        known = self in dist.distributed_c10d._world.pg_map
        return [torch.device("cpu"), torch.device("cuda")] if known else []

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self._timeout = in_seconds(timeout)

    # ---- Ending ----

    def shutdown(self) -> None:
        self._begin_close(None)
        if not self._members:  # PyTorch has shut the others down
            _jobs.settle()

    def abort(self) -> None:
        self._begin_close("its process group was aborted")

    def _begin_close(self, reason: str | None) -> None:
        _jobs.closers.pop(self, None)
        if not self._comm._handle:
            return
        reason = reason or self._failure  # so that no finalize waits for a rank that is stuck
        if self._store:
            _jobs.abort(self._comm, reason)
            if self._store._owns_parent:
                _jobs.abort(self._store._parent, reason)
            self._comm.finalize()
            if self._store._owns_parent:
                self._store._begin_close(reason)
        else:
            _jobs.end(self._comm, reason)
        self._completer.stop()

    def _explain(self, error: _errors.Error) -> None:
        """Make an error speak of global ranks, as PyTorch's calls do."""
        if self._members != list(range(len(self._members))) and not hasattr(error, "_group_rank"):
            vars(error)["_group_rank"] = rank = error.rank  # so that it is translated once
            note = f"ranks here count within the group of global ranks {self._members[:64]}"
            if rank >= 0:
                error.rank = self._members[rank]
                note = f"rank {rank} of this process group is global rank {error.rank}"
            error.args = (f"{error} ({note})",)
        if isinstance(error, _BREAKING):
            self._failure = self._failure or str(error)

    # ---- Collectives ----

    def _start(self, call: Callable[..., Request], *args: object, opts: Any = None) -> Request:
        given = getattr(opts, "timeout", None)  # negative if it is unset
        timeout = in_seconds(given) if given and given.days >= 0 else self._timeout
        try:
            return call(*args, timeout=timeout, async_op=True)
        except _errors.Error as error:
            self._explain(error)
            raise

    def barrier(self, opts: Any = None) -> Work:
        earlier = self._unfinished.waits()
        return Work(self, [self._start(self._comm.barrier, opts=opts)], [], earlier)

    def monitored_barrier(self, timeout: datetime.timedelta, wait_all_ranks: bool = False) -> None:
        """Any barrier's timeout names the missing ranks."""
        opts = dist.BarrierOptions()
        opts.timeout = timeout
        self.barrier(opts).wait()

    def broadcast(self, tensors: Tensors, opts: Any = None) -> Work:
        tensors, root = _listed(tensors), _root(opts)
        copies: list[Finish] = []
        tensor = only(tensors)
        x = readable(tensor) if root == self._comm.rank else writable(tensor, copies)
        return Work(self, [self._start(self._comm.broadcast, x, root, opts=opts)], tensors, copies)

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        tensor = only(_listed(tensors))
        if tensor.is_sparse:
            return self._allreduce_sparse(tensor, opts)
        if found := plain(tensor):  # a bucket of gradients: DLPack would double the call's cost
            address, dtype = found
            args = (address, address, size_t(tensor.numel()), dtype, OPS[_op(opts, tensor)])
            request = self._start(self._comm._transfer, lib.allreduce, args, opts=opts)
            return Work(self, [request], [tensor])
        return self.allreduce_coalesced([tensor], opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        copies: list[Finish] = []
        inputs = [(writable(tensor, copies), _op(opts, tensor)) for tensor in tensors]
        requests = [self._start(self._comm.allreduce, x, op, x, opts=opts) for x, op in inputs]
        return Work(self, requests, tensors, copies)

    def _allreduce_sparse(self, tensor: Tensor, opts: Any) -> Work:
        """Gathers every rank's entries. It needs their number first, so it blocks."""
        if _op(opts, tensor) != "sum":
            raise _errors.UnsupportedError("a sparse tensor can only be summed")
        ours = tensor.detach().coalesce()
        counts = torch.empty(self._comm.size, dtype=torch.int64)
        self.all_gather_single(counts, torch.tensor([len(ours.values())]), opts).wait()
        entries = []
        for rows in (ours.indices().t(), ours.values()):
            everyones = rows.new_empty((int(counts.sum()), *rows.shape[1:]))
            self.allgather([everyones.split(counts.tolist())], [rows], opts).wait()
            entries.append(everyones)
        total = torch.sparse_coo_tensor(
            entries[0].t(), entries[1], tensor.shape, check_invariants=True
        )
        with torch.no_grad():
            tensor.copy_(total.coalesce())
        if tensor.is_cuda:  # a result is ready for every stream
            torch.cuda.current_stream(tensor.device).synchronize()
        return Work(self, [], [tensor])

    def reduce(self, tensors: Tensors, opts: Any = None) -> Work:
        tensor, root = only(tensors), _root(opts)
        copies: list[Finish] = []
        x = writable(tensor, copies) if root == self._comm.rank else readable(tensor)
        request = self._start(self._comm.reduce, x, _op(opts, tensor), root, x, opts=opts)
        return Work(self, [request], tensors, copies)

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        copies: list[Finish] = []
        out, counts = room_for(only(outputs), self._comm.size, copies)
        request = self._start(self._comm.allgatherv, readable(only(inputs)), counts, out, opts=opts)
        return Work(self, [request], outputs[0], copies)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        copies: list[Finish] = []
        pairs = [(readable(x), writable(out, copies)) for x, out in zip(inputs, outputs)]
        requests = [self._start(self._comm.allgather, *pair, opts=opts) for pair in pairs]
        return Work(self, requests, outputs, copies)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        x, root = readable(only(inputs)), _root(opts)
        copies: list[Finish] = []
        out, results = None, only(outputs) if root == self._comm.rank else []
        if root == self._comm.rank:
            out = self._even(*room_for(results, self._comm.size, copies))
        return Work(
            self, [self._start(self._comm.gather, x, root, out, opts=opts)], results, copies
        )

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        copies: list[Finish] = []
        out = writable(output, copies) if _root(opts) == self._comm.rank else None
        request = self._start(self._comm.gather, readable(input), _root(opts), out, opts=opts)
        return Work(self, [request], [output], copies)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        copies: list[Finish] = []
        out, root = writable(only(outputs), copies), _root(opts)
        x = self._even(*joined(only(inputs), self._comm.size)) if root == self._comm.rank else None
        return Work(
            self, [self._start(self._comm.scatter, x, root, out, opts=opts)], outputs, copies
        )

    @staticmethod
    def _even(whole: Tensor, counts: list[int]) -> Tensor:
        if len(set(counts)) > 1:
            raise _errors.InvalidArgumentError("the tensors of the list must have one size")
        return whole

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        copies: list[Finish] = []
        output = only(outputs)
        x, counts = joined(only(inputs), self._comm.size)
        args = (x, counts, _op(opts, output), writable(output, copies))
        return Work(
            self, [self._start(self._comm.reduce_scatterv, *args, opts=opts)], outputs, copies
        )

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        copies: list[Finish] = []
        calls = [
            (readable(x), _op(opts, x), writable(out, copies)) for x, out in zip(inputs, outputs)
        ]
        requests = [self._start(self._comm.reduce_scatter, *args, opts=opts) for args in calls]
        return Work(self, requests, outputs, copies)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        copies: list[Finish] = []
        x, sent = joined(inputs, self._comm.size)
        out, received = room_for(outputs, self._comm.size, copies)
        request = self._start(self._comm.alltoallv, x, sent, received, out, opts=opts)
        return Work(self, [request], outputs, copies)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
    ) -> Work:
        copies: list[Finish] = []
        x, out = readable(input), writable(output, copies)
        sent = split_counts(input, x, input_split_sizes, self._comm.size)
        received = split_counts(output, out, output_split_sizes, self._comm.size)
        request = self._start(self._comm.alltoallv, x, sent, received, out, opts=opts)
        return Work(self, [request], [output], copies)

    # Earlier versions of PyTorch use these names.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    # ---- Messages ----

    def send(self, tensors: Tensors, dest: int, tag: int) -> Work:
        request = self._start(self._comm.send, readable(only(tensors)), dest, tag)
        return Work(self, [request], tensors, ordered=False)

    def recv(self, tensors: Tensors, source: int, tag: int) -> Work:
        copies: list[Finish] = []
        request = self._start(self._comm.recv, source, tag, writable(only(tensors), copies))
        return Work(self, [request], tensors, copies, lambda: source, ordered=False)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        """Comm.recv does not say who sent, so this calls the library, with host memory."""
        copies: list[Finish] = []
        out, message = writable(only(tensors), copies), MessageStruct()
        host = out.cpu()
        if host is not out:
            copies.append(lambda: copy_back(out, host))
        target = describe(host, "tensor", writable=True)
        args = (target, size_t(target.nbytes), ANY_SOURCE, integer(tag, "tag"), byref(message))
        request = self._start(self._comm._transfer, lib.recv, args)
        return Work(self, [request], tensors, copies, lambda: int(message.source), ordered=False)

    recvAnysource = recv_anysource
