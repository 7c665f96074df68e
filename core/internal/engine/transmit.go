package engine

import "gocomm/internal/link"

func (e *Engine) startSend(op *Op) {
	g := op.group
	if err := g.refuseMessage(); err != nil {
		e.fail(op, err)
		return
	}
	p := e.peer(op.peer)
	if p.gone != nil || len(g.finishers) > 0 {
		if err := g.absence(p); err != nil {
			e.failForAbsence(op, err)
			return
		}
	}
	e.post(op, p, link.Header{Kind: frameMessage, Group: g.id, Number: uint64(op.tag)}, op.input)
}

// post queues a message, and sends its first frame if it can.
func (e *Engine) post(op *Op, p *peer, header link.Header, payload []byte) {
	header.Length = uint64(len(payload))
	if e.header = header; op.kind == Collective && p.emit(&e.header, payload) {
		return
	}
	t := e.newTransfer(op, p)
	t.header, t.data, t.sending = header, payload, true
	p.sends.push(t)
	if p.link != nil {
		e.transmit(p)
	}
}

// transmit sends the signals and one frame of data, and reports whether anything moved.
func (e *Engine) transmit(p *peer) (moved bool) {
	if p.flushing {
		if !p.link.Flush() {
			return false
		}
		e.flushed(p)
		moved = true
	}
	for len(p.signals) > 0 {
		if !p.link.Send(&p.signals[0], nil) {
			return moved
		}
		p.signals = p.signals[:copy(p.signals, p.signals[1:])]
		if p.flushing, moved = !p.link.Flush(), true; p.flushing {
			return true
		}
	}
	t := p.sends.first
	if t == nil {
		return moved
	}
	header, size := &t.header, min(p.frameSize(t), t.limit()-t.moved)
	if t.number != 0 {
		e.header = link.Header{Kind: frameMore, Number: t.number}
		header = &e.header
	}
	if !p.link.Send(header, t.data[t.moved:t.moved+size]) {
		return moved
	}
	if t.number == 0 {
		p.opened++
		t.number, t.op.begun = p.opened, true
	}
	t.moved += size
	e.moved += uint64(size)
	if p.flushing = !p.link.Flush(); !p.flushing {
		e.flushed(p)
	}
	return true
}

// frameSize is the largest for a collective, whose ranks have their own work to
// do meanwhile, and so gain nothing from an early start on the first piece.
func (p *peer) frameSize(t *transfer) int {
	if t.header.Kind == frameCollective {
		return p.link.FrameSize(maxBytes)
	}
	return p.link.FrameSize(t.length())
}

// limit is how much of a message may be sent by now.
func (t *transfer) limit() int {
	if t.granted {
		return t.length()
	}
	return min(t.length(), eagerSize)
}

// flushed moves on from the first send, if the link has taken all that it may.
func (e *Engine) flushed(p *peer) {
	p.flushing = false
	t := p.sends.first
	if t == nil || t.number == 0 || t.moved < t.limit() {
		return
	}
	p.sends.remove(t)
	if t.moved < t.length() {
		p.held.push(t)
	} else {
		e.complete(t)
	}
}

// grant lets the rest of a message go. One that has been given up is not found.
func (e *Engine) grant(p *peer, number uint64) {
	if t := p.sends.first; t != nil && t.number == number {
		t.granted = true
		return
	}
	for t := p.held.first; t != nil; t = t.next {
		if t.number == number {
			t.granted = true
			p.held.remove(t)
			p.sends.push(t)
			return
		}
	}
}

func (p *peer) hasOutput() bool { return p.sends.first != nil || len(p.signals) > 0 || p.flushing }
