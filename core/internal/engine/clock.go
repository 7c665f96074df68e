package engine

import (
	"time"

	"gocomm/internal/settings"
)

const (
	forever = settings.Forever
	never   = 2 * forever

	// prodAfter is how long an operation waits before it tells its peers so, and
	// then how long between the times that it does.
	prodAfter = 20 * time.Millisecond
	prodEvery = time.Second
	// checkEvery is how often the links are checked while anything is pending.
	checkEvery = time.Second
	// StallAfter is how long a call waits before it is logged. The gaps then double.
	StallAfter = 30 * time.Second
)

// clock drives deadlines. Reading the time costs a tenth of a small message, so an
// operation is stamped only once it turns out to wait.
type clock struct {
	base    time.Time
	due     time.Duration // no operation needs attention before this
	checkAt time.Duration
}

func (c *clock) now() time.Duration { return time.Since(c.base) }

func (e *Engine) tick(now time.Duration) {
	for op := e.pending.last; op != nil && !op.stamped; op = op.prev {
		op.stamped, op.started, op.alarm = true, now, now+min(prodAfter, op.timeout)
		e.due = min(e.due, op.alarm)
	}
	if now >= e.due {
		e.ring(now)
	}
}

// ring attends to the operations whose alarms are due.
func (e *Engine) ring(now time.Duration) {
	e.due = never
	if e.pending.count == 0 {
		return
	}
	if now >= e.checkAt {
		e.checkAt = now + checkEvery
		for _, p := range e.linked {
			p.link.Check()
			e.checkLane(p)
		}
	}
	e.due = e.checkAt
	if !e.anyAlarm(now) {
		return
	}
	// A rank that was frozen must see what came meanwhile. And one that other traffic
	// keeps from ever being idle must still take in what a peer is stuck on.
	e.drain()
	e.toAttend = e.pending.appendTo(e.toAttend[:0])
	for _, op := range e.toAttend {
		if !op.done && now >= op.alarm {
			e.attend(op, now)
		}
	}
	clear(e.toAttend)
	e.anyAlarm(now)
}

// anyAlarm reports whether an alarm is due, and brings e.due forward to those that are not.
func (e *Engine) anyAlarm(now time.Duration) (ringing bool) {
	// Thousands of pending requests must not each cause a pass over all of them.
	soonest := now + time.Duration(e.pending.count)*time.Microsecond
	for op := e.pending.first; op != nil; op = op.next {
		if now >= op.alarm {
			ringing = true
		} else {
			e.due = min(e.due, max(op.alarm, soonest))
		}
	}
	return ringing
}

func (e *Engine) attend(op *Op, now time.Duration) {
	waited := now - op.started
	if waited >= op.timeout {
		e.giveUp(op, true)
		return
	}
	if !op.prodded {
		op.watch()
	}
	if waited >= max(op.logAt, StallAfter) {
		if op.logAt = 2 * waited; op == e.pending.first {
			e.Owner.Stalled(op.String(), waited, op.awaited())
		}
	}
	op.alarm = op.started + min(op.timeout, max(op.logAt, StallAfter))
	if op.kind == Collective {
		// Its next round may wait for other ranks.
		op.alarm = min(op.alarm, now+min(waited, prodEvery))
	}
	if !op.prodded || op.kind == Collective && op.step != op.proddedAt {
		op.proddedAt = op.step
		e.prod(op)
	}
}
