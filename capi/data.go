package main

// #include "call.h"
import "C"

import (
	"cmp"
	"context"
	"errors"

	"gocomm/core"
	"gocomm/internal/status"
)

// This file is the hot path: nothing in it allocates, but for a fence's ranks and a split's part.

func doData(f *function, c *call, o options) error {
	comm, err := c.communicator()
	if err != nil {
		return err
	}
	out, err := c.outputs()
	if err != nil {
		return err
	}
	described, err := f.data(c, comm.Comm, o.flags)
	if err != nil {
		return err
	}
	return out.deliver(comm.Do(context.Background(), described.Within(o.timeout)))
}

func startData(f *function, c *call, o options) (request, error) {
	comm, err := c.communicator()
	if err != nil {
		return request{}, err
	}
	out, err := c.outputs()
	if err != nil {
		return request{}, err
	}
	described, err := f.data(c, comm.Comm, o.flags)
	if err != nil {
		return request{}, err
	}
	started, err := comm.Start(context.Background(), described.Within(o.timeout))
	return request{inCore: true, started: started, out: out}, err
}

// outputs are where a core.Result goes. Either may be absent.
type outputs struct {
	message sized[C.gocomm_message_t]
	part    *C.gocomm_t
}

func (c *call) outputs() (out outputs, err error) {
	switch {
	case c.function == C.CALL_SPLIT:
		out.part, err = outPointer[C.gocomm_t](c.result, "part")
	case c.result != nil:
		out.message, err = messageLayout.check(c.result)
	}
	return out, err
}

func (out outputs) deliver(result core.Result, err error) error {
	if out.message.start != nil && (err == nil || errors.Is(err, status.Truncated)) {
		out.message.write(&C.gocomm_message_t{
			source: C.int(result.Source), tag: C.int(result.Tag), size: C.size_t(result.Size),
		})
	}
	if err == nil && result.Part != nil {
		return adopt(result.Part, out.part)
	}
	return err
}

func send(c *call, _ *core.Comm, _ core.Flags) (core.Call, error) {
	buffer, err := bounded(&c.in, c.count, "buffer")
	return core.Send(buffer, int(c.rank), int(c.tag)), err
}

func recv(c *call, _ *core.Comm, _ core.Flags) (core.Call, error) {
	buffer, err := bounded(&c.out, c.count, "buffer")
	return core.Recv(buffer, int(c.rank), int(c.tag)), err
}

func probe(c *call, _ *core.Comm, flags core.Flags) (core.Call, error) {
	return core.Probe(int(c.rank), int(c.tag), flags), nil
}

func fence(c *call, _ *core.Comm, flags core.Flags) (core.Call, error) {
	ranks, err := c.ranks()
	return core.Fence(ranks, flags), err
}

func split(c *call, _ *core.Comm, _ core.Flags) (core.Call, error) {
	return core.Split(int(c.rank), int(c.tag)), nil
}

func barrier(*call, *core.Comm, core.Flags) (core.Call, error) { return core.Barrier(), nil }

// uniform describes the collectives that have one count for all ranks.
func uniform(c *call, _ *core.Comm, _ core.Flags) (core.Call, error) {
	if c.count > maxBuffer {
		return core.Call{}, invalid("count is %d, which is more than memory can hold", uint64(c.count))
	}
	in, out, count := endless(&c.in), endless(&c.out), int(c.count)
	dtype, op, root := core.DType(c.dtype), core.Op(c.op), int(c.rank)
	switch c.function {
	case C.CALL_ALLREDUCE:
		return core.Allreduce(in, out, count, dtype, op), nil
	case C.CALL_BROADCAST:
		return core.Broadcast(out, count, dtype, root), nil
	case C.CALL_REDUCE:
		return core.Reduce(in, out, count, dtype, op, root), nil
	case C.CALL_GATHER:
		return core.Gather(in, out, count, dtype, root), nil
	case C.CALL_SCATTER:
		return core.Scatter(in, out, count, dtype, root), nil
	case C.CALL_ALLGATHER:
		return core.Allgather(in, out, count, dtype), nil
	case C.CALL_REDUCE_SCATTER:
		return core.ReduceScatter(in, out, count, dtype, op), nil
	default:
		return core.Alltoall(in, out, count, dtype), nil
	}
}

// varying describes the collectives that have a count for each rank.
func varying(c *call, comm *core.Comm, _ core.Flags) (core.Call, error) {
	in, out := endless(&c.in), endless(&c.out)
	dtype, op, root := core.DType(c.dtype), core.Op(c.op), int(c.rank)
	if c.function == C.CALL_ALLTOALLV {
		sendCounts, sendErr := borrowCounts(c.list, comm, "send_counts")
		recvCounts, recvErr := borrowCounts(c.recv_counts, comm, "recv_counts")
		return core.Alltoallv(in, out, sendCounts, recvCounts, dtype), cmp.Or(sendErr, recvErr)
	}
	counts, err := borrowCounts(c.list, comm, "counts")
	switch c.function {
	case C.CALL_GATHERV:
		return core.Gatherv(in, out, counts, dtype, root), err
	case C.CALL_SCATTERV:
		return core.Scatterv(in, out, counts, dtype, root), err
	case C.CALL_ALLGATHERV:
		return core.Allgatherv(in, out, counts, dtype), err
	default:
		return core.ReduceScatterv(in, out, counts, dtype, op), err
	}
}
