package mesh

import (
	"bufio"
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"syscall"
	"time"

	"gocomm/core/internal/endpoint"
	"gocomm/internal/handshake"
	"gocomm/internal/wire"
)

// lastWrite bounds how long a close waits for a frame that is half written.
const lastWrite = 100 * time.Millisecond

// peer is the connections to one incarnation. There are two if both sides dialed
// at once: each side then writes on the first that it had, and reads from both.
type peer struct {
	mesh        *Mesh
	incarnation uint64
	ctx         context.Context // its cause is why the peer was closed
	cancel      context.CancelCauseFunc

	mu      sync.Mutex
	conns   []*endpoint.Conn // conns[0] is the one to write on
	readers int
	urgent  [][]byte
	bulk    [][]byte
	writer  chan struct{} // not nil while a goroutine writes; closed when it has done
	asked   map[uint64]chan *wire.Envelope
	serving map[uint64]context.CancelFunc
}

func newPeer(m *Mesh, incarnation uint64) *peer {
	p := &peer{
		mesh: m, incarnation: incarnation,
		asked: map[uint64]chan *wire.Envelope{}, serving: map[uint64]context.CancelFunc{},
	}
	p.ctx, p.cancel = context.WithCancelCause(m.endpoint.Tasks.Context())
	return p
}

// encode panics on a message over the frame limit: every sender bounds its own.
func encode(message *wire.Envelope) []byte {
	frame, err := wire.Encode(message)
	if err != nil {
		panic(err)
	}
	return frame
}

func (p *peer) dial(member *wire.Member) {
	conn, err := p.mesh.endpoint.DialMember(p.ctx, member, handshake.Control)
	if err == nil {
		_ = wire.Write(conn, &wire.Envelope{}) // If this fails, so does the first read.
		p.serve(conn)
		return
	}
	p.mu.Lock()
	connected := len(p.conns) > 0
	p.mu.Unlock()
	if connected {
		return // The peer's own dial worked, and its reader will report its end.
	}
	down := Down{Incarnation: p.incarnation, Err: err}
	if successor, ok := endpoint.Successor(err, member); ok {
		down.Successor, down.SameSlot = successor.Incarnation, successor.Slot == member.GetSlot()
	}
	p.mesh.fail(p, down)
}

// serve reads from a connection until it ends.
func (p *peer) serve(conn *endpoint.Conn) {
	if !p.add(conn) {
		_ = conn.Close()
		return
	}
	reader := bufio.NewReader(conn)
	var err error
	for err == nil {
		message := &wire.Envelope{}
		if err = wire.Read(reader, message); err == nil {
			p.dispatch(message)
		}
	}
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, syscall.ECONNRESET) {
		err = errors.New("its connection closed")
	}
	if p.retire() {
		p.mesh.fail(p, Down{Incarnation: p.incarnation, Err: err, Established: true})
	}
}

func (p *peer) add(conn *endpoint.Conn) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ctx.Err() != nil {
		return false
	}
	p.conns = append(p.conns, conn)
	p.readers++
	p.flush()
	return true
}

// retire reports whether the last reader has ended. Another one gets a moment to
// deliver what it holds, which may be the peer's last words.
func (p *peer) retire() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, conn := range p.conns {
		_ = conn.SetReadDeadline(time.Now().Add(lastWrite))
	}
	p.readers--
	return p.readers == 0
}

func (p *peer) send(message *wire.Envelope) {
	frame := encode(message)
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ctx.Err() != nil {
		return
	}
	if message.GetMembership() != nil {
		p.urgent = append(p.urgent, frame)
	} else {
		p.bulk = append(p.bulk, frame)
	}
	p.flush()
}

// flush writes on the sender's goroutine while the socket has room, which saves
// a wake-up a message. What does not fit goes to a goroutine that may block.
func (p *peer) flush() {
	if len(p.conns) == 0 || p.writer != nil {
		return
	}
	conn := p.conns[0]
	for frame := p.pop(); frame != nil; frame = p.pop() {
		if rest := frame[conn.TryWrite(frame):]; len(rest) > 0 {
			p.writer = make(chan struct{})
			p.mesh.endpoint.Tasks.Go(func() { p.write(conn, rest) })
			return
		}
	}
}

func (p *peer) write(conn *endpoint.Conn, frame []byte) {
	for frame != nil {
		_, err := conn.Write(frame)
		p.mu.Lock()
		if err != nil {
			p.urgent, p.bulk = nil, nil // The reader reports the failure.
		}
		if frame = p.pop(); frame == nil {
			close(p.writer)
			p.writer = nil
		}
		p.mu.Unlock()
	}
}

func (p *peer) pop() []byte {
	queue := &p.urgent
	if len(*queue) == 0 {
		queue = &p.bulk
	}
	if len(*queue) == 0 {
		return nil
	}
	frame := (*queue)[0]
	(*queue)[0], *queue = nil, (*queue)[1:]
	return frame
}

// close ends the peer. farewell, if any, is the last frame on each connection.
func (p *peer) close(farewell []byte, why error) {
	p.mu.Lock()
	p.cancel(why)
	conns := slices.Clone(p.conns)
	if farewell != nil && len(conns) > 0 {
		p.bulk = append(p.bulk, farewell)
		p.flush()
		for _, conn := range conns[1:] {
			conn.TryWrite(farewell)
		}
	}
	writer := p.writer
	p.mu.Unlock()
	if writer != nil && farewell != nil {
		_ = conns[0].SetWriteDeadline(time.Now().Add(lastWrite))
		<-writer
	}
	for _, conn := range conns {
		_ = conn.Close()
	}
}
