package membership

import (
	"math"
	"time"
)

const never = time.Duration(math.MaxInt64)

// clock keeps two times. Leases run on the host's. Every wait for a peer runs on
// awake, which leaves out the time by which this process overslept its ticks, so
// that a stopped or starved process does not take its own silence for a peer's.
type clock struct {
	timeout time.Duration

	now   time.Duration
	wake  time.Duration // when the next tick is due
	awake time.Duration
	slept time.Duration // all that awake leaves out
	// Until this awake time, a long stall of our own explains whatever went wrong.
	dazedUntil time.Duration
	nextBeat   time.Duration
}

func newClock(now, timeout time.Duration) clock {
	// awake starts above 0, which timers use for "not set".
	c := clock{timeout: max(timeout, time.Millisecond), now: now, awake: 1}
	c.wake = now + c.beat()
	return c
}

// beat is the period of ticks in an idle job.
func (c *clock) beat() time.Duration { return c.timeout / 8 }

// interval is the period of pings.
func (c *clock) interval() time.Duration { return c.timeout / 4 }

// moment is how long to wait for a fact that should be on its way.
func (c *clock) moment() time.Duration { return min(100*time.Millisecond, c.interval()) }

func (c *clock) dazed() bool { return c.awake < c.dazedUntil }

func (c *clock) due(timer time.Duration) bool { return timer != 0 && c.awake >= timer }

func (c *clock) advance(now time.Duration) {
	now = max(now, c.now)
	late := max(0, now-c.wake)
	c.awake += now - c.now - late
	c.now, c.slept = now, c.slept+late
	if late >= c.timeout/2 {
		c.dazedUntil = c.awake + 2*c.timeout
	}
}

// schedule sets the next tick to the earliest timer.
func (m *Machine) schedule() {
	if m.ended != nil {
		m.wake = never
		return
	}
	next := m.nextBeat
	consider := func(timer time.Duration) {
		if timer != 0 {
			next = min(next, timer)
		}
	}
	for _, w := range m.watches.list {
		consider(m.verdictAt(w))
		consider(w.redialAt)
	}
	consider(m.agree.slowAt)
	consider(m.reform.slowAt)
	consider(m.outlived)
	if m.call != nil {
		consider(m.call.hopelessAt)
	}
	m.wake = m.now + max(0, next-m.awake)
}
