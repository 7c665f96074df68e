package shm

import (
	"time"

	"gocomm/internal/memory"
)

// A payload can reach the receiver through the caches, or be streamed past them
// to memory. Between cores that share a cache the first is nearly twice as fast.
// Between those that do not, the second is over twice as fast. No process can
// tell which it has, and in a virtual machine that changes by the second.
//
// So every trialEvery frames the sender times one frame in the usual way and the
// next in the other. The receiver adds its own time for each, and its votes steer the sender.
const (
	minSteered = 2 << 10
	trialEvery = 43 // a prime, so that trials fall on every part of a message
	maxVotes   = 3
)

// The marks of a frame, in its slot.
const (
	markTimed = 1 << iota
	markStreamed
	markTrial // it went the other way
)

var origin = time.Now()

type steering struct {
	steered uint32 // frames sent

	marks   uint16        // of the frame being received
	size    int           // likewise
	started time.Duration // less the sender's time
	usual   float64       // the cost a byte of the last timed frame that went the usual way
	votes   int           // for streaming, less those against
}

// fill copies a large payload into the ring, and marks its slot.
func (c *conn) fill(s *slot, dst, payload []byte) {
	streamed := c.out.streaming.Load() != 0
	var marks uint16
	var start time.Duration
	if c.steered++; c.steered%trialEvery < 2 {
		if marks = markTimed; c.steered%trialEvery == 1 {
			marks, streamed = markTimed|markTrial, !streamed
		}
		start = time.Since(origin)
	}
	if streamed {
		marks |= markStreamed
		memory.Stream(dst, payload)
	} else {
		copy(dst, payload)
	}
	if marks&markTimed != 0 {
		c.fence.Store(0) // The stores count once they have landed.
		*s.sendTime() = time.Since(origin) - start
	}
	s.marks = marks
}

func (c *conn) startTiming(s *slot, size int) {
	c.marks, c.size, c.started = s.marks, size, time.Since(origin)-*s.sendTime()
}

// vote compares two neighbouring frames. One that was held up costs only one vote.
func (c *conn) vote() {
	cost, marks := float64(time.Since(origin)-c.started)/float64(c.size), c.marks
	if c.marks = 0; marks&markTrial == 0 {
		c.usual = cost
		return
	}
	streamed, cached := cost, c.usual
	if marks&markStreamed == 0 {
		streamed, cached = cached, streamed
	}
	// The caches get the benefit of the doubt: they spare the memory bus.
	if streamed*1.2 < cached {
		c.votes = min(c.votes+1, maxVotes)
	} else {
		c.votes = max(c.votes-1, -maxVotes)
	}
	if streaming := c.in.streaming.Load(); streaming == 0 && c.votes > 1 || streaming != 0 && c.votes < 0 {
		c.in.streaming.Store(1 - streaming)
	}
}
