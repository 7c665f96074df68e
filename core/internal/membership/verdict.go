package membership

import (
	"time"

	"gocomm/internal/status"
	"gocomm/internal/wire"
)

// fate is the merged verdict on one member. A verdict is never taken back within
// its epoch, and follows the member into the next one if it is still in the view.
type fate struct {
	verdict *wire.Verdict
	lease   time.Duration // see leaseAfter
	// vanished: its connection closed and a dial was refused, both under a lease.
	// A successor at its address then shows that it had exited, however late that comes.
	vanished bool
}

func (m *Machine) verdicts() (verdicts []*wire.Verdict) {
	for rank := range m.gone.all() {
		verdicts = append(verdicts, m.fates[rank].verdict)
	}
	return verdicts
}

// learn merges a verdict, and passes it on if that changed anything.
func (m *Machine) learn(verdict *wire.Verdict, from int) {
	rank := int(verdict.GetRank())
	if verdict == nil || !m.isRank(rank) || rank == m.rank {
		return
	}
	old := m.fates[rank]
	if old == nil {
		m.condemn(verdict, from)
		m.announce(rank)
	} else if merged := mergeVerdicts(old.verdict, verdict); merged != nil {
		before := verdictCode(old.verdict)
		old.verdict, m.judged = merged, true
		news := m.fresh.add(from)
		news.Verdicts = append(news.Verdicts, merged)
		if verdictCode(merged) != before {
			m.host.Gone(rank, m.goneError(rank))
			m.announce(rank)
		}
	}
}

// condemn records the first verdict on a member.
func (m *Machine) condemn(verdict *wire.Verdict, from int) {
	rank := int(verdict.Rank)
	member := m.view.Members[rank]
	f := &fate{verdict: verdict, lease: m.leaseAfter(verdict)}
	if w := m.watches.find(member.Incarnation); w != nil {
		f.vanished = w.vanished
	}
	known := &wire.Verdict{Restarted: m.slotClaimed(member.Slot)}
	if e := m.exits[member.Incarnation]; e != nil {
		known.Kind, known.How, known.Proof = wire.Verdict_EXITED, e.how, e.proof
	}
	if merged := mergeVerdicts(verdict, known); merged != nil {
		f.verdict, from = merged, local
	}
	m.fates[rank], m.gone, m.rewire = f, m.gone.with(rank), true
	if m.judged = true; verdict.Kind == wire.Verdict_SILENT {
		m.silent = append(m.silent, member.Incarnation)
	}
	news := m.fresh.add(from)
	news.Verdicts = append(news.Verdicts, f.verdict)
	if m.call != nil {
		m.call.hopelessAt = 0
	}

	err := m.goneError(rank)
	left := verdict.Kind == wire.Verdict_LEFT
	// A leaver's own cause, which spares what it had finished, travels ahead of its verdict.
	if !left || m.cause(0) == nil {
		m.merge(&wire.Cause{Status: uint32(err.Code), Rank: int32(rank), Text: err.Message}, from)
	}
	m.host.Gone(rank, err)
	if left {
		m.anyLeft = true // Its connections stay: its last messages may still be on them.
	} else {
		if m.watches.find(member.Incarnation) != nil && verdict.Kind == wire.Verdict_SILENT {
			m.dismiss(rank, false)
		}
		m.host.Drop(member.Incarnation)
	}
	m.forget(member.Incarnation)
}

// mergeVerdicts returns nil if the new one adds nothing. Silence stays the
// reason, whatever became of the member later.
func mergeVerdicts(old, next *wire.Verdict) *wire.Verdict {
	better := old.Kind != wire.Verdict_SILENT && next.Kind > old.Kind ||
		old.Kind == wire.Verdict_EXITED && next.Kind == old.Kind && old.How == "" && next.How != ""
	story := old
	if better {
		story = next
	}
	proof := old.Proof || next.Proof
	restarted := (old.Restarted || next.Restarted) && story.Kind != wire.Verdict_LEFT
	if !better && proof == old.Proof && restarted == old.Restarted {
		return nil
	}
	return &wire.Verdict{Rank: old.Rank, Kind: story.Kind, How: story.How, Proof: proof, Restarted: restarted}
}

func verdictCode(verdict *wire.Verdict) status.Code {
	switch {
	case verdict.Kind == wire.Verdict_LEFT:
		return status.PeerLeft
	case verdict.Restarted:
		return status.PeerRestarted
	}
	return status.PeerUnavailable
}

func (m *Machine) goneError(rank int) *status.Error { return m.describe(rank, m.fates[rank].verdict) }

func (m *Machine) describe(rank int, verdict *wire.Verdict) *status.Error {
	code, who, how := verdictCode(verdict), m.view.Describe(rank), status.Printable(verdict.How)
	if code == status.PeerLeft {
		return status.Blame(code, rank, "%s left%s", who, because(how))
	}
	if how == "" {
		how = "its process ended"
	}
	if code == status.PeerRestarted {
		how += "; it has been restarted"
	}
	return status.Blame(code, rank, "%s is gone: %s", who, how)
}

func because(reason string) string {
	if reason == "" {
		return ""
	}
	return ": " + reason
}

func (m *Machine) announce(rank int) {
	err := m.goneError(rank)
	m.event(eventKinds[err.Code], rank, err.Message)
}

var eventKinds = map[status.Code]EventKind{status.PeerUnavailable: Failed, status.PeerRestarted: Restarted, status.PeerLeft: Left}

// seekSuccessor dials a lost member's address again, if a new process there would be proof.
func (m *Machine) seekSuccessor(rank int) {
	if f := m.fates[rank]; f.vanished && !f.verdict.Proof {
		m.askForView(m.view.Members[rank])
	}
}
