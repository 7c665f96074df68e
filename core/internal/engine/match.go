package engine

import (
	"gocomm/core/internal/schedule"
	"gocomm/internal/link"
	"gocomm/internal/status"
)

var errNoMessage = status.Errorf(status.NotFound, "no such message has arrived")

// inbox is where a receive puts its message.
func (op *Op) inbox() place {
	device := op.where(schedule.Output)
	return place{data: op.output, device: device, staged: device != nil}
}

func (op *Op) matches(p *peer, h *link.Header) bool {
	return (op.peer == p.rank || op.peer == Any) && (uint64(op.tag) == h.Number || op.tag == Any)
}

// accepts tells a receive or probe of the message that it matches, and reports
// whether it takes it. If not, the operation has ended, and the message stays.
func (e *Engine) accepts(op *Op, p *peer, h *link.Header) bool {
	op.result = Result{Source: op.group.RankOf(p.rank), Tag: int(h.Number), Size: int(h.Length)}
	switch {
	case op.kind == Probe:
		e.finish(op, nil)
	case op.result.Size > len(op.output):
		e.finish(op, status.Errorf(status.Truncated, "%v failed: the message has %d bytes and the buffer %d; it stays receivable", op, h.Length, len(op.output)))
	default:
		op.begun = true
	}
	return !op.done
}

func (e *Engine) startRecv(op *Op) {
	g, noWait := op.group, op.noWait
	if err := g.refuseMessage(); err != nil {
		e.fail(op, err)
		return
	}
	for t := g.unexpected.first; t != nil; t = t.next {
		if op.matches(t.peer, &t.header) {
			if e.accepts(op, t.peer, &t.header) {
				g.unexpected.remove(t)
				e.adopt(t, op, op.inbox())
			}
			return
		}
	}
	op.posted = true
	g.posted.push(op)
	if op.peer == Any {
		e.wildcards++
	} else {
		e.want(e.peer(op.peer))
	}
	troubled := e.anyGone || len(g.finishers) > 0
	if noWait || troubled {
		e.sweep()
	}
	// A poll needs nothing of a rank that has only finalized.
	if troubled && op.posted && (!noWait || op.peer != Any && e.peers[op.peer].gone != nil) {
		e.checkSenders(op)
	}
	if noWait && !op.done {
		e.fail(op, errNoMessage)
	}
}

func (e *Engine) unpost(op *Op) {
	op.posted = false
	op.group.posted.remove(op)
	if op.peer == Any {
		e.wildcards--
	} else {
		e.peers[op.peer].wants--
	}
}

func (e *Engine) routeMessage(p *peer, g *Group) bool {
	if g.finished || g.fatal {
		e.answerFinished(p, g)
		return true
	}
	for op := g.posted.first; op != nil; {
		next := op.queued
		if op.matches(p, &p.frame) {
			e.unpost(op)
			if e.accepts(op, p, &p.frame) {
				p.target = e.newTransfer(op, p)
				p.target.place, p.target.cold = op.inbox(), e.overflowsCache(p, op.result.Size, 2)
				return true
			}
		}
		op = next
	}
	if !e.stashFrame(p) {
		return false
	}
	g.unexpected.push(p.target)
	return true
}

// dropUnexpected discards a group's messages that nobody has asked for: those
// that drop selects, or all of them.
func (e *Engine) dropUnexpected(g *Group, drop func(*transfer) bool) {
	all := g.unexpected
	g.unexpected = transferQueue{}
	for t := all.first; t != nil; t = all.first {
		if all.remove(t); drop == nil || drop(t) {
			e.discard(t)
		} else {
			g.unexpected.push(t)
		}
	}
}

// checkSenders fails a posted receive that may be waiting for a rank that is gone.
//
// A receive from any source fails once for each member that goes, since nobody
// can tell whether it needed that one, and whenever no sender is left.
func (e *Engine) checkSenders(op *Op) {
	g := op.group
	if op.peer != Any {
		if p := e.peers[op.peer]; p.ended || g.hasFinished(p) {
			if err := g.absence(p); err != nil {
				e.failForAbsence(op, err)
			}
		}
		return
	}
	if len(g.losses) > 0 {
		err := g.losses[0]
		g.losses = g.losses[1:]
		e.fail(op, err)
		return
	}
	var last *status.Error
	for rank := range g.size {
		if rank == g.rank {
			continue
		}
		p := e.peer(g.WorldRank(rank))
		if last = g.absence(p); last == nil || p.gone != nil && !p.ended {
			// Having one sender say when it finalizes is enough to learn when all have.
			if op.prodded {
				e.signal(p, link.Header{Kind: frameWaiting, Group: g.id})
			}
			return
		}
	}
	if last != nil {
		e.failForAbsence(op, status.Blame(last.Code, last.Rank, "no other rank is left to send: %s", last.Message))
	}
}
