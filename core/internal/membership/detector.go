package membership

import (
	"fmt"
	"maps"
	"strings"
	"time"

	"gocomm/internal/status"
	"gocomm/internal/wire"
)

// Trouble is what happened to a connection.
type Trouble int

// The kinds of trouble.
const (
	// Closed: an established connection ended, after delivering all that came over it.
	Closed Trouble = iota
	// Refused: a dial found that the peer does not listen any more.
	Refused
	// Unreachable: a dial failed in a way that may pass.
	Unreachable
	// Exhausted: this process lacks the resources to dial.
	Exhausted
	// Succeeded: another incarnation answers at the peer's very address.
	Succeeded
	// Replaced is Succeeded by a process that has or wants the peer's slot.
	Replaced
)

// exit is the word that a process has ended. It becomes a verdict only once the
// farewell that the process may have sent has had its chance to arrive.
type exit struct {
	how       string
	at        time.Duration
	proof     bool
	restarted bool
}

// ExpectExitReports says whether a launcher will call Exited for every process.
func (m *Machine) ExpectExitReports(expect bool) {
	m.begin()
	m.launcher = expect
	m.settle()
}

// Exited is the kernel's or the launcher's word that a process has ended. how may be empty.
func (m *Machine) Exited(incarnation uint64, how string) {
	m.begin()
	m.exited(incarnation, status.Printable(how), false)
	m.settle()
}

func (m *Machine) exited(incarnation uint64, how string, restarted bool) {
	if m.ended != nil || incarnation == m.self.GetIncarnation() {
		return
	}
	e := m.exits[incarnation]
	if e == nil {
		e = &exit{at: m.awake, proof: m.inTouch()}
		m.exits[incarnation] = e
	}
	if e.how == "" {
		e.how = how
	}
	e.restarted = e.restarted || restarted
	if rank := m.rankOf(incarnation); m.gone.has(rank) {
		m.learn(e.verdict(rank), local)
	} else if rank < 0 {
		m.loseOutsider(incarnation)
	} else {
		m.sweep()
	}
}

func (e *exit) verdict(rank int) *wire.Verdict {
	return &wire.Verdict{Rank: uint32(rank), Kind: wire.Verdict_EXITED, How: e.how, Proof: e.proof, Restarted: e.restarted}
}

// Down says that a connection ended, or that none could be made.
func (m *Machine) Down(incarnation uint64, trouble Trouble, why string) {
	m.begin()
	if m.ended == nil {
		m.down(incarnation, trouble, status.Printable(why))
	}
	m.settle()
}

func (m *Machine) down(incarnation uint64, trouble Trouble, why string) {
	rank := m.rankOf(incarnation)
	if trouble == Succeeded || trouble == Replaced {
		if f := m.fates[rank]; f != nil && f.vanished {
			m.learn(&wire.Verdict{Rank: uint32(rank), Proof: true}, local)
		}
		m.exited(incarnation, "another process answers at its address", trouble == Replaced)
	}
	if rank < 0 {
		m.loseOutsider(incarnation)
		return
	}
	w := m.suspect(rank)
	if w == nil {
		return
	}
	w.down, w.downAt, w.why = true, m.now, why
	if trouble == Closed {
		w.drained = w.heard
	}
	m.noteExhaustion(w, trouble == Exhausted)
	switch {
	case trouble == Closed && w.closedAt == 0:
		// One fresh dial tells a reset from a death. An exit report tells it for less.
		w.closedAt, w.redialAt = m.awake, m.awake
		if m.expectsExit(w) {
			w.redialAt += m.moment() / 10
		}
	case trouble == Closed || trouble == Exhausted || w.refusedAt != 0:
	case w.seesExit && w.peer.HostId != m.self.GetHostId():
		// Its process lives, so a firewall refuses us. It could see us exit too, and
		// take that for proof, so it must be given the time to doubt itself.
	case trouble != Unreachable || w.closedAt != 0:
		w.refusedAt, w.vanished = m.awake, trouble == Refused && w.closedAt != 0 && m.inTouch()
		m.sweep()
	}
}

// noteExhaustion names a shortage that lasts, before anyone takes it for a silence.
func (m *Machine) noteExhaustion(w *watch, exhausted bool) {
	switch {
	case !exhausted:
		w.exhaustedAt = 0
	case w.exhaustedAt == 0:
		w.exhaustedAt = m.awake
	case m.awake-w.exhaustedAt >= m.interval():
		m.merge(&wire.Cause{
			Status: uint32(status.Limit), Rank: int32(m.rank), Fatal: true,
			Text: fmt.Sprintf("%s cannot connect to rank %d: %s", m.view.Describe(m.rank), w.rank, w.why),
		}, local)
	}
}

// Suspect looks into a member now, because its data link or a request to it failed.
func (m *Machine) Suspect(epoch int64, rank int) {
	m.begin()
	if m.ended == nil && epoch == m.number() && m.isRank(rank) {
		if w := m.suspect(rank); w != nil && w.asked == 0 && !w.down {
			m.ping(w)
		}
	}
	m.settle()
}

// suspect watches a member until it answers. It returns nil if nothing is to be found out.
func (m *Machine) suspect(rank int) *watch {
	if rank == m.rank || m.gone.has(rank) || m.finished.has(rank) {
		return nil
	}
	w := m.watch(m.view.Members[rank], rank)
	w.suspect = true
	return w
}

// reconnected: the peer lives, but messages to it may be lost. Ours are sent
// again. Those of the layers above cannot be, so the epoch is broken.
func (m *Machine) reconnected(w *watch) {
	w.down, w.closedAt, w.refusedAt, w.redialAt, w.synced, w.vanished = false, 0, 0, 0, false, false
	if w.rank < 0 {
		return
	}
	m.agree.resend()
	m.reform.resend()
	m.merge(&wire.Cause{
		Status: uint32(status.Aborted), Rank: int32(w.rank), Fatal: true,
		Text: fmt.Sprintf("%s lost its connection to %s, though both live (%s)",
			m.view.Describe(m.rank), m.view.Describe(w.rank), w.why),
	}, local)
}

func (m *Machine) expectsExit(w *watch) bool { return m.launcher || w.seesExit }

// verdictAt is when a watched peer will be declared lost, if nothing else is heard.
func (m *Machine) verdictAt(w *watch) time.Duration {
	e := m.exits[w.peer.Incarnation]
	if m.outlived != 0 {
		return 0
	}
	if w.rank < 0 || e == nil && w.refusedAt == 0 {
		return w.deadline
	}
	since, told := w.refusedAt, !m.expectsExit(w)
	if e != nil {
		since, told = e.at, e.how != "" || !m.launcher
	}
	grace := m.moment()
	switch {
	case w.drained:
		if told {
			grace = 0
		}
	case !w.neighbour && !w.swept, m.anyLeft, m.finalizing:
		// A farewell may be on a long way round, and others are better placed to judge.
		grace = m.timeout / 2
	}
	return min(w.deadline, since+grace)
}

// detect pings, declares the overdue lost, and repairs the overlay around them.
func (m *Machine) detect() {
	beat := m.awake >= m.nextBeat
	if beat {
		m.nextBeat = m.awake + m.beat()
		maps.DeleteFunc(m.exits, func(_ uint64, e *exit) bool { return m.awake-e.at > 4*m.timeout })
		if m.view != nil {
			m.sweep()
		}
	}
	for again := true; again; {
		if m.rewire {
			m.repair()
		}
		again = false
		for _, w := range m.watches.list {
			if m.due(m.verdictAt(w)) && m.watches.find(w.peer.Incarnation) == w {
				if m.accuse(w); m.ended != nil {
					return
				}
				again = true
			}
		}
	}
	for _, w := range m.watches.list {
		if m.due(w.redialAt) || beat && m.needsPing(w) {
			m.ping(w)
		}
	}
}

func (m *Machine) needsPing(w *watch) bool {
	if m.awake-w.pinged >= m.interval()-m.beat()/2 {
		return true
	}
	return w.pinged < m.awake && (w.down || w.asked == 0 && w.lease-m.now < m.timeout/2)
}

func (m *Machine) accuse(w *watch) {
	if m.slept-m.beat() >= w.slept && w.refusedAt == 0 && m.exits[w.peer.Incarnation] == nil {
		// This process was starved meanwhile, and the answer may be waiting to be read. Ask once more.
		w.deadline, w.slept = m.awake+m.interval(), never
		m.ping(w)
		return
	}
	if w.rank < 0 {
		m.loseOutsider(w.peer.Incarnation)
		return
	}
	verdict := &wire.Verdict{Rank: uint32(w.rank)}
	switch e := m.exits[w.peer.Incarnation]; {
	case e != nil:
		verdict = e.verdict(w.rank)
	case w.refusedAt != 0 && w.closedAt != 0:
		verdict.Kind, verdict.How = wire.Verdict_CLOSED, fmt.Sprintf("its connection closed, and it cannot be reached (%s)", w.why)
	case w.refusedAt != 0:
		verdict.Kind, verdict.How = wire.Verdict_CLOSED, fmt.Sprintf("it cannot be reached (%s)", w.why)
	case w.exhaustedAt != 0:
		// The fault is ours, and the peer will hold us lost. It must not go too.
		m.exclude(fmt.Sprintf("it cannot connect to rank %d: %s", w.rank, w.why))
		return
	case w.down:
		verdict.How = fmt.Sprintf("no answer to rank %d for %v (%s)", m.rank, m.timeout, w.why)
	default:
		verdict.How = fmt.Sprintf("no answer to rank %d for %v; it is frozen or cut off", m.rank, m.timeout)
		if !w.heard && w.peer.HostId != m.self.GetHostId() && len(w.peer.Addresses) > 0 {
			verdict.How += ", or a firewall blocks " + status.Printable(strings.Join(w.peer.Addresses, ", "))
		}
	}
	m.learn(verdict, local)
	m.forget(w.peer.Incarnation)
}

// loseOutsider gives up on a joiner, or on a joiner's contact. Either can be tried again.
func (m *Machine) loseOutsider(incarnation uint64) {
	if m.watches.find(incarnation) != nil || m.exits[incarnation] != nil {
		m.withdraw(incarnation)
	}
	m.forget(incarnation)
}
