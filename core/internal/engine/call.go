package engine

import (
	"context"
	"fmt"
	"math"
	"time"
	"unsafe"

	"gocomm/core/internal/reduce"
	"gocomm/core/internal/schedule"
	"gocomm/internal/data"
	"gocomm/internal/status"
)

// Kind says what a Call does.
type Kind uint8

// The kinds of call.
const (
	Send Kind = iota + 1
	Recv
	Probe
	Collective
)

// Any is the source or tag that matches all.
const Any = -1

// MaxPending is the most operations that an epoch holds at once.
const MaxPending = 1 << 18

// maxBytes bounds a buffer at what any machine can address, so that no size overflows.
const maxBytes = 1 << 47

// Call is a message or a collective, with ranks of its group.
type Call struct {
	Kind       Kind
	Collective data.Collective
	NoWait     bool // for a probe
	Type       data.Type
	Op         data.Op
	Peer       int // the destination, the source or the root
	Tag        int
	Count      int
	Input      []byte
	Output     []byte
	Counts     []int
	RecvCounts []int
	Timeout    time.Duration // 0: the default; negative: none
}

// Result describes the message that a receive or probe matched. For a
// collective, Number says which of its group it was.
type Result struct {
	Source, Tag, Size int
	Number            uint64
}

// Do runs a call on the calling thread.
func (g *Group) Do(ctx context.Context, c *Call) (Result, *status.Error) {
	e := g.engine
	e.enter()
	defer e.leave()
	op, err := e.submit(ctx, g, c)
	if err != nil {
		return Result{}, err
	}
	if !op.done {
		e.await(op, forever)
	}
	return e.reap(op)
}

// Request refers to an operation until its Wait has returned.
type Request struct {
	op     *Op
	serial uint64
}

// ErrSpent is the result of a second Wait.
var ErrSpent = status.Errorf(status.InvalidArgument, "wait failed: the request has been waited for already")

// Start begins a call. It fails only if the call is refused outright.
func (g *Group) Start(ctx context.Context, c *Call) (Request, *status.Error) {
	e := g.engine
	e.enter()
	defer e.leave()
	op, err := e.submit(ctx, g, c)
	if err != nil {
		return Request{}, err
	}
	e.poll(op, startRounds)
	return Request{op, op.serial}, nil
}

// Ready makes progress for up to patience, and reports whether the call has ended.
func (r Request) Ready(patience time.Duration) bool {
	e := r.op.engine
	e.enter()
	defer e.leave()
	if r.op.serial != r.serial || r.op.done {
		return true
	}
	if patience > 0 {
		return e.await(r.op, patience)
	}
	e.tick(e.now())
	e.sweep()
	return r.op.done
}

// Wait waits for the call's end, and spends the request.
func (r Request) Wait() (Result, *status.Error) {
	e := r.op.engine
	e.enter()
	defer e.leave()
	if r.op.serial == r.serial && !r.op.done {
		e.await(r.op, forever)
	}
	if r.op.serial != r.serial {
		return Result{}, ErrSpent
	}
	return e.reap(r.op)
}

// Cancel ends the call, unless it has ended.
func (r Request) Cancel() { r.end(false) }

func (r Request) end(timedOut bool) {
	e := r.op.engine
	e.enter()
	defer e.leave()
	if r.op.serial == r.serial && !r.op.done {
		e.giveUp(r.op, timedOut)
	}
}

func (e *Engine) submit(ctx context.Context, g *Group, c *Call) (*Op, *status.Error) {
	err := g.check(c)
	if err == nil && e.pending.count >= MaxPending {
		err = status.Errorf(status.Limit, "%d calls are pending, which is the limit; wait for some first", MaxPending)
	}
	if err != nil {
		return nil, status.Failed(err, "%s", c.name())
	}
	op := e.newOp(g, c)
	if c.Kind == Collective {
		if err := op.prepare(c); err != nil {
			e.recycle(op)
			return nil, status.Failed(err, "%s", c.name())
		}
	}
	if ctx.Done() != nil {
		if err := op.bind(ctx); err != nil {
			e.recycle(op)
			return nil, status.Failed(err, "%s", c.name())
		}
	}
	e.pending.push(op)
	switch c.Kind {
	case Send:
		e.startSend(op)
	case Collective:
		e.enqueue(op)
	default:
		e.startRecv(op, c.NoWait)
	}
	return op, nil
}

func (c *Call) name() string {
	if c.Kind == Collective {
		return c.Collective.String()
	}
	return [...]string{"call", "send", "recv", "probe"}[c.Kind]
}

func invalid(format string, args ...any) error {
	return status.Errorf(status.InvalidArgument, format, args...)
}

// CheckRank refuses what is not a rank of a communicator of this size.
func CheckRank(role string, rank, size int) error {
	if rank < 0 || rank >= size {
		return invalid("%s %d is out of range: ranks run from 0 to %d", role, rank, size-1)
	}
	return nil
}

func (g *Group) check(c *Call) error {
	switch {
	case g.finished:
		return invalid("the communicator has been finalized")
	case c.Kind == Collective:
		return g.checkCollective(c)
	case c.Kind == 0:
		return invalid("the call is empty")
	case c.Tag > math.MaxInt32 || c.Tag < 0 && (c.Tag != Any || c.Kind == Send):
		return invalid("tag %d is out of range: tags run from 0 to %d", c.Tag, math.MaxInt32)
	case len(c.Input) > maxBytes:
		return status.Errorf(status.Limit, "%d bytes is over the limit of %d", len(c.Input), maxBytes)
	case c.Kind == Send:
		return CheckRank("destination", c.Peer, g.size)
	case c.Peer != Any:
		return CheckRank("source", c.Peer, g.size)
	}
	return nil
}

func (g *Group) checkCollective(c *Call) error {
	if c.Collective.Reduces() {
		if reduce.For(c.Type, c.Op) == nil {
			return reduce.Check(c.Type, c.Op)
		}
	} else if c.Type.Size() == 0 {
		return invalid("%v is not an element type", c.Type)
	}
	if c.Collective.Rooted() {
		if err := CheckRank("root", c.Peer, g.size); err != nil {
			return err
		}
	}
	if !c.Collective.Varying() {
		blocks := g.size
		if c.Collective <= data.Allreduce {
			blocks = 1
		}
		return checkCount(c.Count, blocks*c.Type.Size())
	}
	if c.Collective == data.Alltoallv {
		if err := g.checkCounts(c.RecvCounts, c.Type); err != nil {
			return err
		}
	}
	return g.checkCounts(c.Counts, c.Type)
}

func checkCount(count, bytesEach int) error {
	if count < 0 {
		return invalid("a count of %d is negative", count)
	}
	if count > math.MaxInt32 && count > maxBytes/bytesEach {
		return status.Errorf(status.Limit, "a count of %d is over the limit of %d bytes a buffer", count, maxBytes)
	}
	return nil
}

func (g *Group) checkCounts(counts []int, t data.Type) error {
	if len(counts) != g.size {
		return invalid("there are %d counts for %d ranks", len(counts), g.size)
	}
	sum := 0
	for _, count := range counts {
		if err := checkCount(count, t.Size()); err != nil {
			return err
		}
		if sum += count; sum > maxBytes/t.Size() {
			return checkCount(sum, t.Size())
		}
	}
	return nil
}

// prepare checks a collective's buffers against each other, and plans it.
func (op *Op) prepare(c *Call) error {
	g := op.group
	in, out := uintptr(unsafe.Pointer(unsafe.SliceData(c.Input))), uintptr(unsafe.Pointer(unsafe.SliceData(c.Output)))
	call := &op.engine.planning
	*call = schedule.Call{
		Collective: c.Collective, Layout: g.layout, Rank: g.rank, Root: c.Peer,
		ElemSize: c.Type.Size(), Count: c.Count, Counts: c.Counts, RecvCounts: c.RecvCounts,
		InPlace: in == out && len(c.Input) > 0 && len(c.Output) > 0, Average: c.Op == data.Avg,
	}
	defer func() { call.Counts, call.RecvCounts = nil, nil }()
	if c.Collective == data.Alltoallv {
		if err := checkExchange(call); err != nil {
			return err
		}
	}
	inSize, outSize := call.Extents()
	if call.InPlace {
		op.input = c.Input
		if len(c.Output) > len(c.Input) {
			op.input = c.Output
		}
		op.output = op.input
	}
	if err := checkBuffer("send", op.input, inSize); err != nil {
		return err
	}
	if err := checkBuffer("receive", op.output, outSize); err != nil {
		return err
	}
	if !call.InPlace && inSize > 0 && outSize > 0 && in < out+uintptr(outSize) && out < in+uintptr(inSize) {
		return invalid("the send and receive buffers overlap; for a call in place, pass one buffer as both")
	}
	op.input, op.output = op.input[:inSize], op.output[:outSize]
	op.signature, op.kernel = sign(c), reduce.For(c.Type, c.Op)
	op.plan.Build(call)
	return nil
}

func checkExchange(c *schedule.Call) error {
	for rank, count := range c.Counts {
		if count != c.RecvCounts[rank] && (c.InPlace || rank == c.Rank) {
			why := "in place they must be equal"
			if rank == c.Rank {
				why = "that is this rank"
			}
			return invalid("the send count for rank %d is %d and the receive count is %d, but %s", rank, count, c.RecvCounts[rank], why)
		}
	}
	return nil
}

func checkBuffer(role string, buffer []byte, need int) error {
	if len(buffer) >= need {
		return nil
	}
	problem := fmt.Sprintf("has %d bytes", len(buffer))
	if buffer == nil {
		problem = "is NULL"
	}
	return invalid("the %s buffer %s, but the call needs %d bytes", role, problem, need)
}
