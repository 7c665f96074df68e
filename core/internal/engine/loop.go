package engine

import "gocomm/internal/link"

// loop is a rank's link to itself, which holds one frame. With it, a message to
// oneself takes the same path as any other.
type loop struct {
	header  link.Header
	buffer  []byte
	payload []byte // what is left of the frame
	full    bool
}

func (l *loop) Kind() link.Kinds  { return link.SHM }
func (l *loop) FrameSize(int) int { return 64 << 10 }

func (l *loop) Send(h *link.Header, payload []byte) bool {
	if l.full {
		return false
	}
	l.buffer = append(l.buffer[:0], payload...)
	l.header, l.payload, l.full = *h, l.buffer, true
	return true
}

func (l *loop) Next(h *link.Header) (int, bool) {
	if !l.full {
		return 0, false
	}
	*h = l.header
	l.Skip(0)
	return len(l.payload), true
}

func (l *loop) Read(dst []byte) int {
	n := copy(dst, l.payload)
	l.Skip(n)
	return n
}

func (l *loop) Skip(n int) {
	l.payload = l.payload[n:]
	l.full = len(l.payload) > 0
}

func (l *loop) Peek() []byte { return l.payload }
func (l *loop) Flush() bool  { return true }
func (l *loop) Release()     {}
func (l *loop) Err() error   { return nil }
func (l *loop) Fd() int      { return -1 }
func (l *loop) Check()       {}
func (l *loop) Wake()        {}
func (l *loop) Unsent() bool { return false }
func (l *loop) Close()       {}

func (l *loop) Arm(read, write bool) (uint32, bool) { return 0, read && l.full || write && !l.full }
