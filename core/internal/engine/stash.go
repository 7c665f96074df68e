package engine

import (
	"fmt"
	"math/bits"

	"golang.org/x/sys/unix"

	"gocomm/internal/status"
)

const (
	// Budget bounds the memory for what arrives unasked. Past it, senders wait.
	Budget = 256 << 20
	// peerShare may be used by each peer even past the budget, so that a flood from
	// one rank cannot stop another. Its early messages of collectives may use as much again.
	peerShare = 2 << 20
	// pullBudget leaves room for small messages after large ones have been pulled in.
	pullBudget = Budget * 3 / 4

	messageOverhead = 256 // counted for each message, however small
	minClass        = 6
	maxSpareBytes   = 4 << 20
)

// stash is the memory for messages that nobody has asked for yet. Eager parts use
// buffers that are kept for reuse. A whole large message is mapped by itself, so
// that its memory goes back at once.
type stash struct {
	used       int
	spare      [bits.UintSize][][]byte // by the logarithm of their size
	spareBytes int
	warned     bool
}

func (s *stash) get(p *peer, size int) []byte {
	class := bits.Len(uint(max(size, 1<<minClass) - 1))
	s.count(p, 1<<class+messageOverhead)
	last := len(s.spare[class]) - 1
	if last < 0 {
		return make([]byte, size, 1<<class)
	}
	buffer := s.spare[class][last]
	s.spare[class][last], s.spare[class] = nil, s.spare[class][:last]
	s.spareBytes -= cap(buffer)
	return buffer[:size]
}

func (s *stash) put(p *peer, buffer []byte) {
	s.count(p, -cap(buffer)-messageOverhead)
	if cap(buffer) > eagerSize {
		_ = unix.Munmap(buffer)
	} else if s.spareBytes+cap(buffer) <= maxSpareBytes {
		class := bits.Len(uint(cap(buffer) - 1))
		s.spare[class] = append(s.spare[class], buffer)
		s.spareBytes += cap(buffer)
	}
}

func (s *stash) count(p *peer, bytes int) {
	s.used += bytes
	p.stashed += bytes
}

// stashFrame makes a place for the eager part of the message that p's frame
// opens, if there is room, and sets p.target to it.
func (e *Engine) stashFrame(p *peer) bool {
	switch {
	case p.gone != nil: // What it sent before it left is bounded by its link.
	case p.frame.Kind == frameCollective && !e.needsMore(p):
		// It is best left in the link, which saves a copy. But its sender may count
		// on it being taken, though a root must not run ahead without end.
		if p.hoarded >= peerShare || !e.idle && !p.blocksRound() {
			return false
		}
	case p.stashed >= peerShare && e.stash.used >= Budget:
		e.warnFull(p)
		return false
	}
	p.target = e.newTransfer(nil, p)
	p.target.header = p.frame
	p.target.data = e.stash.get(p, min(int(p.frame.Length), eagerSize))
	return true
}

// blocksRound reports whether an operation waits for nothing but room, to p among
// others. p may then be waiting for room in the same way.
func (p *peer) blocksRound() bool { return p.sends.first != nil && p.sends.first.op.onlySends() }

// needsMore reports whether an operation waits for some frame from p.
func (e *Engine) needsMore(p *peer) bool {
	sends := 0
	for t := p.sends.first; t != nil && sends < p.wants; t = t.next {
		sends++
	}
	return p.wants > sends || e.wildcards > 0
}

// pull takes in the large messages that nobody has asked for, as far as the budget
// goes, so that their senders can go on. It costs a copy, so it is left until
// this rank has nothing better to do. It reports whether it asked for any.
func (e *Engine) pull() (asked bool) {
	for _, p := range e.linked {
		for _, t := range p.arriving {
			if t.op != nil || t.granted || t.header.Kind != frameMessage || t.length() <= eagerSize {
				continue
			}
			var whole []byte
			if e.stash.used+t.length() <= pullBudget {
				whole, _ = unix.Mmap(-1, 0, t.length(), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
			}
			if whole == nil {
				if p.held.first != nil { // Each waits for the other to receive.
					e.warnFull(p)
				}
				continue
			}
			copy(whole, t.data[:t.moved])
			e.stash.put(p, t.data)
			e.stash.count(p, len(whole)+messageOverhead)
			t.data, asked = whole, true
			e.askForRest(t)
		}
	}
	return asked
}

func (e *Engine) warnFull(p *peer) {
	if !e.stash.warned {
		e.stash.warned = true
		e.Log.Warn(fmt.Sprintf("rank %d has no room for more that arrives unasked (%s), so %s waits until this rank receives",
			e.Rank, budgetText, e.View.Describe(p.rank)))
	}
}

var budgetText = fmt.Sprintf("the budget is %d MiB, of which %d MiB for large messages", Budget>>20, pullBudget>>20)

// explainWait says what a message that timed out was waiting for.
func (e *Engine) explainWait(op *Op) *status.Error {
	ranks := op.awaited()
	if len(ranks) == 0 {
		return status.Errorf(status.Timeout, "timed out after %v: no rank has sent such a message", op.timeout)
	}
	what := "has sent no such message"
	switch p := e.peers[ranks[0]]; {
	case p.link == nil:
		what = "has not answered"
	case op.kind == Send:
		what = "has not received it, and buffers only so much: " + budgetText
	case op.begun:
		what = "stopped in the middle of the message"
	case p.unrouted:
		what = "is held up by earlier messages that this rank has not received: " + budgetText
	}
	return status.Blame(status.Timeout, ranks[0], "timed out after %v: %s %s", op.timeout, e.View.Describe(ranks[0]), what)
}
