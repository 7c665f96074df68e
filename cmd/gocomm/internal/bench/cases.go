package bench

import (
	"context"
	"encoding/binary"
	"fmt"
	"math"

	"gocomm/core"
)

// Elements are float32, and the root is rank 0.
const elementSize = 4

// input is element i of a rank's send buffer. It is a small whole number, so
// that sums are exact in any order, and it repeats with a prime period, so that
// a misplaced chunk shows.
func input(rank, i int) float32 { return float32(1 + i%1021 + rank%509) }

// A kind is a call that can be measured.
type kind struct {
	name                          string
	sendsToEach, receivesFromEach bool // that buffer has a block for each rank
	onlyRootReceives              bool
	// calls gives one iteration's calls on this rank.
	calls func(c *testCase) []core.Call
	// want is element i of what this rank receives.
	want func(c *testCase, i int) float32
}

func one(call core.Call) []core.Call { return []core.Call{call} }

var kinds = []kind{
	{
		name: "send", // a round trip between ranks 0 and 1
		calls: func(c *testCase) []core.Call {
			switch c.rank {
			case 0:
				return []core.Call{core.Send(c.send, 1, 0), core.Recv(c.recv, 1, 0)}
			case 1:
				return []core.Call{core.Recv(c.recv, 0, 0), core.Send(c.send, 0, 0)}
			}
			c.recv = nil
			return nil
		},
		want: func(c *testCase, i int) float32 { return input(1-c.rank, i) },
	},
	{
		name: "allreduce",
		calls: func(c *testCase) []core.Call {
			return one(core.Allreduce(c.send, c.recv, c.count, core.Float32, core.Sum))
		},
		want: (*testCase).sum,
	},
	{
		name:  "barrier",
		calls: func(*testCase) []core.Call { return one(core.Barrier()) },
	},
	{
		name: "broadcast",
		calls: func(c *testCase) []core.Call {
			buffer := c.recv
			if c.rank == 0 {
				buffer, c.recv = c.send, nil
			}
			return one(core.Broadcast(buffer, c.count, core.Float32, 0))
		},
		want: func(_ *testCase, i int) float32 { return input(0, i) },
	},
	{
		name: "reduce", onlyRootReceives: true,
		calls: func(c *testCase) []core.Call {
			return one(core.Reduce(c.send, c.recv, c.count, core.Float32, core.Sum, 0))
		},
		want: (*testCase).sum,
	},
	{
		name: "gather", receivesFromEach: true, onlyRootReceives: true,
		calls: func(c *testCase) []core.Call { return one(core.Gather(c.send, c.recv, c.count, core.Float32, 0)) },
		want:  (*testCase).gathered,
	},
	{
		name: "scatter", sendsToEach: true,
		calls: func(c *testCase) []core.Call { return one(core.Scatter(c.send, c.recv, c.count, core.Float32, 0)) },
		want:  func(c *testCase, i int) float32 { return input(0, c.rank*c.count+i) },
	},
	{
		name: "allgather", receivesFromEach: true,
		calls: func(c *testCase) []core.Call { return one(core.Allgather(c.send, c.recv, c.count, core.Float32)) },
		want:  (*testCase).gathered,
	},
	{
		name: "reduce_scatter", sendsToEach: true,
		calls: func(c *testCase) []core.Call {
			return one(core.ReduceScatter(c.send, c.recv, c.count, core.Float32, core.Sum))
		},
		want: func(c *testCase, i int) float32 { return c.sum(c.rank*c.count + i) },
	},
	{
		name: "alltoall", sendsToEach: true, receivesFromEach: true,
		calls: func(c *testCase) []core.Call { return one(core.Alltoall(c.send, c.recv, c.count, core.Float32)) },
		want:  func(c *testCase, i int) float32 { return input(i/c.count, c.rank*c.count+i%c.count) },
	},
}

// A testCase is one rank's part in one call at one size.
type testCase struct {
	kind              kind
	rank, size, count int
	send, recv        []byte
	calls             []core.Call
	rankTerms         float32 // the sum of input(r, i) - input(0, i) over all ranks
}

func newCase(k kind, rank, size, bytes int) *testCase {
	buffer := func(blockEach bool) []byte {
		if blockEach {
			return make([]byte, bytes*size)
		}
		return make([]byte, bytes)
	}
	c := &testCase{kind: k, rank: rank, size: size, count: bytes / elementSize, send: buffer(k.sendsToEach)}
	if rank == 0 || !k.onlyRootReceives {
		c.recv = buffer(k.receivesFromEach)
	}
	for i := range len(c.send) / elementSize {
		binary.NativeEndian.PutUint32(c.send[i*elementSize:], math.Float32bits(input(rank, i)))
	}
	for r := range size {
		c.rankTerms += input(r, 0) - input(0, 0)
	}
	c.calls = k.calls(c)
	return c
}

func (c *testCase) sum(i int) float32      { return float32(c.size)*input(0, i) + c.rankTerms }
func (c *testCase) gathered(i int) float32 { return input(i/c.count, i%c.count) }

func (c *testCase) repeat(comm *core.Comm, iterations int) error {
	for range iterations {
		for i := range c.calls {
			if _, err := comm.Do(context.Background(), c.calls[i]); err != nil {
				return err
			}
		}
	}
	return nil
}

// check compares what was received with what is right, and then clears it.
func (c *testCase) check() error {
	for i := range len(c.recv) / elementSize {
		got := math.Float32frombits(binary.NativeEndian.Uint32(c.recv[i*elementSize:]))
		if want := c.kind.want(c, i); got != want {
			return fmt.Errorf("wrong result: %s of %s gave rank %d the value %v at element %d, not %v",
				c.kind.name, formatSize(c.count*elementSize), c.rank, got, i, want)
		}
	}
	clear(c.recv)
	return nil
}
