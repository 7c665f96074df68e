package core

import (
	"context"
	"time"

	"google.golang.org/protobuf/proto"

	"gocomm/core/internal/engine"
	"gocomm/internal/status"
	"gocomm/internal/wire"
)

const (
	// grace is how long the calls that a cause spares may take, and how long the
	// last messages of a rank that has left.
	grace = time.Second
	// verdictWait is how long a failed connection waits to be explained by a death.
	verdictWait = time.Second
)

// wait is a pending call of the control plane.
type wait struct {
	cancel context.CancelCauseFunc
	// doomed says why it can no longer succeed, or is nil. It runs under the epoch's lock.
	doomed func() *status.Error

	// Only for a call of the application:
	name    string
	since   time.Time
	awaited func() []int // may take the roster's lock, so it never runs under the epoch's
}

// watch ends w when it is doomed or the epoch is closed, until stop is called.
func (ep *epoch) watch(w *wait) (stop func()) {
	ep.mu.Lock()
	defer ep.mu.Unlock()
	ep.waits[w] = struct{}{}
	ep.review(w)
	return func() {
		ep.mu.Lock()
		defer ep.mu.Unlock()
		delete(ep.waits, w)
	}
}

// until returns a context that ends as a watched wait does.
func (ep *epoch) until(ctx context.Context, doomed func() *status.Error) (_ context.Context, stop func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	unwatch := ep.watch(&wait{cancel: cancel, doomed: doomed})
	return ctx, func() {
		unwatch()
		cancel(nil)
	}
}

func (ep *epoch) review(w *wait) {
	if err := w.doomed(); err != nil {
		w.cancel(err)
	} else if ep.closed != nil {
		w.cancel(ep.closed)
	}
}

// update changes what is known of the epoch, and ends the calls that this dooms.
func (ep *epoch) update(change func()) {
	ep.mu.Lock()
	defer ep.mu.Unlock()
	change()
	for w := range ep.waits {
		ep.review(w)
	}
	close(ep.changed)
	ep.changed = make(chan struct{})
}

// aborted returns the first cause once someone has aborted the whole or this part,
// or has started a reform. The caller holds the lock.
func (ep *epoch) aborted(part uint64) *status.Error {
	for _, cause := range []*wire.Cause{ep.causes[part], ep.causes[0]} {
		if cause.GetFatal() {
			return cause.Err()
		}
	}
	return nil
}

// loss is a member that has gone.
type loss struct {
	rank int
	// inGrace is set for a moment after it has left on purpose: a fence that it
	// passed may still be on its way here.
	inGrace bool
}

func (ep *epoch) verdict(rank int) *status.Error {
	ep.mu.Lock()
	defer ep.mu.Unlock()
	return ep.gone[rank]
}

func (ep *epoch) noteBroken(cause *wire.Cause) {
	err, part := cause.Err(), cause.GetPart()
	first := false
	ep.update(func() {
		merged := proto.CloneOf(cause)
		if first = ep.causes[part] == nil; !first { // The grace may have passed.
			merged.SparedFences = min(merged.SparedFences, ep.causes[part].GetSparedFences())
		}
		ep.causes[part] = merged
	})
	if first && part == 0 && err.Rank >= 0 && err.Rank < len(ep.view.GetMembers()) {
		ep.node.client.Broken(ep.view.GetMembers()[err.Rank].GetIncarnation(), err.Message)
	}
	ep.engine.Break(part, err, cause.GetSparedCollectives(), cause.GetFatal())
	// What is spared may still need a rank that is busy for hours. Only a mismatch
	// promises to leave earlier collectives alone.
	if cause.GetSparedCollectives()+cause.GetSparedFences() > 0 && (err.Code != status.Mismatch || cause.GetFatal()) {
		ep.node.tasks.After(ep.ctx, grace, func() {
			ep.engine.Break(part, err, 0, false)
			ep.update(func() { ep.causes[part].SparedFences = 0 })
		})
	}
}

func (ep *epoch) noteGone(rank int, verdict *status.Error) {
	left, at := verdict.Code == status.PeerLeft, 0
	ep.update(func() {
		ep.gone[rank], at = verdict, len(ep.losses)
		ep.losses = append(ep.losses, loss{rank, left})
	})
	if ep.engine.Gone(rank, verdict, !left); left {
		ep.node.tasks.After(ep.ctx, grace, func() {
			ep.engine.Gone(rank, ep.verdict(rank), true)
			ep.update(func() { ep.losses[at].inGrace = false })
		})
	}
}

// await reports whether a condition, which runs under the lock, came true in time.
func (ep *epoch) await(ctx context.Context, patience time.Duration, condition func() bool) bool {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for {
		ep.mu.Lock()
		holds, changed := condition(), ep.changed
		ep.mu.Unlock()
		if holds || ctx.Err() != nil {
			return holds
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
}

// awaitNews gives a verdict time to arrive. It waits in two halves, so that a freeze
// of this process cannot use up the time.
func (ep *epoch) awaitNews(ctx context.Context, arrived func() bool) bool {
	for range 2 {
		if ep.await(ctx, verdictWait/2, arrived) {
			return true
		}
	}
	return false
}

// awaitVerdict has the roster look into a rank whose connection failed, and
// reports whether that was explained.
func (ep *epoch) awaitVerdict(ctx context.Context, rank int) bool {
	ep.node.roster.Suspect(ep.view.GetEpoch(), rank)
	return ep.awaitNews(ctx, func() bool { return ep.gone[rank] != nil || ep.closed != nil || ep.causes[0].GetFatal() })
}

// unreachable breaks the epoch over a rank that others may still hear, but this one cannot reach.
func (ep *epoch) unreachable(rank int, why error) *status.Error {
	code, culprit := status.PeerUnavailable, rank
	if limit := status.From(why); limit.Code == status.Limit { // One of the two is out of descriptors.
		if code = status.Limit; limit.Rank != rank {
			culprit = ep.rank
		}
	}
	err := status.Blame(code, culprit, "%s cannot be reached from %s: %v", ep.view.Describe(rank), ep.view.Describe(ep.rank), why)
	ep.breakWith(0, err, 0, 0, true)
	return err
}

// breakWith tells every rank of a cause.
func (ep *epoch) breakWith(part uint64, err *status.Error, collectives, fences uint64, fatal bool) {
	ep.node.roster.Break(ep.view.GetEpoch(), &wire.Cause{
		Part: part, Status: uint32(err.Code), Rank: int32(err.Rank), Text: status.Printable(err.Message),
		SparedCollectives: collectives, SparedFences: fences, Fatal: fatal,
	})
}

// overdueKey is a collective that timed out.
type overdueKey struct{ part, number uint64 }

// settle tells the other ranks of the faults that the engine has found. A call
// that failed runs it before it returns, so that whatever its caller does next
// cannot pass for the first cause.
func (ep *epoch) settle() {
	ep.settling.Lock()
	defer ep.settling.Unlock()
	for _, fault := range ep.engine.TakeFaults() {
		cause := fault.Cause
		if fault.Overdue != 0 {
			cause = ep.explainOverdue(fault)
		}
		ep.breakWith(fault.Group, cause, fault.Spared, ep.progress(fault.Group).Fences, fault.Fatal)
	}
}

func (ep *epoch) explainOverdue(fault engine.Fault) *status.Error {
	missing := ep.findMissing(fault.Members, &wire.Survey{Part: fault.Group}, func(r *wire.Report) bool {
		return r.GetCollectives() < fault.Overdue
	})
	if missing != nil {
		ep.update(func() { ep.overdue[overdueKey{fault.Group, fault.Overdue}] = missing })
	}
	return amend(fault.Cause, missing)
}

// amend adds who was missing to an error, and puts the blame there.
func amend(err, missing *status.Error) *status.Error {
	if missing == nil {
		return err
	}
	return status.Blame(err.Code, missing.Rank, "%s; %s", err.Message, missing.Message)
}
