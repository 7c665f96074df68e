package membership

import (
	"slices"
	"time"

	"gocomm/internal/wire"
)

// watch is what a process knows at first hand of one peer. Times are on the
// awake clock, and 0 if not set, unless they say otherwise.
type watch struct {
	peer *wire.Member
	rank int // -1 for a joiner, or a joiner's contact

	// Why it is watched. A watch with no reason left is dropped.
	neighbour bool
	swept     bool
	suspect   bool // until it answers
	wanted    bool // a joiner, or a joiner's contact
	held      []heldNews

	synced   bool // it has been sent all the facts, so the fresh ones will do
	seesExit bool

	heard    bool          // something came from it
	drained  bool          // and then its connection ended, so its farewell would have come too
	answered bool          // a pong came
	pinged   time.Duration // the last ping
	asked    time.Duration // the oldest ping since the last pong
	deadline time.Duration // when silence makes it lost
	slept    time.Duration // the clock's, at the last pong; never after a reprieve
	lease    time.Duration // host's clock: until then it cannot have given up on us

	downAt    time.Duration // host's clock: messages may have been lost then
	down      bool
	closedAt  time.Duration
	redialAt  time.Duration
	refusedAt time.Duration
	vanished  bool // see fate
	// exhaustedAt: since then, this process has lacked the resources to dial it.
	exhaustedAt time.Duration
	why         string // what the network said
}

// watches keeps their order, so that a run does not depend on a map's.
type watches struct {
	list  []*watch
	index map[uint64]*watch
}

func (ws *watches) find(incarnation uint64) *watch { return ws.index[incarnation] }

// watch returns a peer's watch, and starts one if need be. The caller gives it a reason.
func (m *Machine) watch(peer *wire.Member, rank int) *watch {
	if w := m.watches.find(peer.Incarnation); w != nil {
		return w
	}
	w := &watch{peer: peer, rank: rank, deadline: m.awake + m.timeout, slept: m.slept, lease: m.inheritedLease()}
	if m.watches.index == nil {
		m.watches.index = map[uint64]*watch{}
	}
	m.watches.list = append(m.watches.list, w)
	m.watches.index[peer.Incarnation] = w
	w.seesExit = m.host.Watch(peer)
	m.ping(w)
	return w
}

// unwatch ends the watches that match. A loop over the list may call it.
func (m *Machine) unwatch(match func(*watch) bool) {
	if !slices.ContainsFunc(m.watches.list, match) {
		return
	}
	m.watches.list = slices.DeleteFunc(slices.Clone(m.watches.list), func(w *watch) bool {
		if !match(w) {
			return false
		}
		delete(m.watches.index, w.peer.Incarnation)
		m.host.Unwatch(w.peer.Incarnation)
		return true
	})
}

func (m *Machine) forget(incarnation uint64) {
	if w := m.watches.find(incarnation); w != nil {
		m.unwatch(func(other *watch) bool { return other == w })
	}
}

func (m *Machine) prune() {
	m.unwatch(func(w *watch) bool {
		return !w.neighbour && !w.swept && !w.suspect && !w.wanted && len(w.held) == 0
	})
}

func (m *Machine) ping(w *watch) {
	w.pinged, w.redialAt = m.awake, 0
	if w.asked == 0 {
		w.asked = m.awake
	}
	ping := &wire.Ping{Sent: int64(m.now)}
	if m.view == nil {
		m.attempt++
		ping.Applicant = &wire.Applicant{Member: m.self, Attempt: m.attempt}
	}
	m.send(w.peer, &wire.Membership{Body: &wire.Membership_Ping{Ping: ping}})
}

func (m *Machine) answer(to *wire.Member, ping *wire.Ping) {
	m.pong(to, &wire.Pong{Sent: ping.Sent})
}

func (m *Machine) pong(to *wire.Member, pong *wire.Pong) {
	pong.Patience = int64(m.patience())
	m.send(to, &wire.Membership{Body: &wire.Membership_Pong{Pong: pong}})
}

// ponged is the only sign of life that counts, since it shows both directions to work.
func (m *Machine) ponged(from uint64, message *wire.Membership) {
	pong := message.GetPong()
	w, sent := m.watches.find(from), time.Duration(pong.Sent)
	if w == nil || sent > m.now {
		return
	}
	w.answered, w.asked, w.deadline, w.slept, w.exhaustedAt = true, 0, m.awake+m.timeout, m.slept, 0
	w.lease = sent + min(max(0, time.Duration(pong.Patience)), m.timeout)
	if m.view == nil {
		m.contactAnswered(w, pong)
		return
	}
	if message.Epoch > m.number() {
		m.askForView(w.peer)
	}
	if w.down && sent >= w.downAt {
		m.reconnected(w)
	}
	w.suspect = w.down
	m.release(w, sent)
	m.prune()
}
