package membership

import (
	"time"

	"gocomm/internal/wire"
)

// A process that has exited may first have reformed without us. So an exit is
// proof only if it is seen under a lease: a time until which nobody can have
// given up on this member. Each pong grants one, and the shortest counts.

// lease is on the host's clock.
func (m *Machine) lease() time.Duration {
	if m.view == nil {
		return m.firstLease()
	}
	lease := never
	for _, w := range m.watches.list {
		if e := m.exits[w.peer.Incarnation]; w.rank >= 0 && (e == nil || !e.proof) {
			lease = min(lease, w.lease)
		}
	}
	for _, f := range m.fates {
		if !f.verdict.Proof {
			lease = min(lease, f.lease)
		}
	}
	return lease
}

// firstLease is that of a process with no view yet. Nobody watches a founder before
// the view is handed out. A joiner may be admitted, and given up, at any time.
func (m *Machine) firstLease() time.Duration {
	if m.attempt == 0 && !m.dazed() {
		return m.now + m.timeout/2
	}
	if m.joining == nil {
		return -never
	}
	return min(m.joining.lease, m.now+m.interval())
}

// inheritedLease covers a new neighbour until it answers. It had no reason to
// watch us before we had one to watch it.
func (m *Machine) inheritedLease() time.Duration { return min(m.lease(), m.now+m.interval()) }

// leaseAfter is for how long a verdict without proof leaves exits believable.
// A silent member may be the better half of the job. For any other, proof may be on its way.
func (m *Machine) leaseAfter(verdict *wire.Verdict) time.Duration {
	if verdict.Kind == wire.Verdict_SILENT {
		return -never
	}
	return m.inheritedLease()
}

// patience is the lease that this member grants. It covers all its neighbours,
// so that one which is losing touch with the job takes the asker's lease with it.
func (m *Machine) patience() time.Duration {
	patience := m.timeout
	for _, w := range m.watches.list {
		if w.rank >= 0 {
			patience = min(patience, w.deadline-m.awake)
		}
	}
	return max(0, patience)
}

// undivided reports whether this member holds nobody lost who may be alive. Its
// own word that it goes is then proof: it has agreed to nothing without the living.
func (m *Machine) undivided() bool {
	for _, f := range m.fates {
		if !f.verdict.Proof && f.verdict.Kind != wire.Verdict_LEFT {
			return false
		}
	}
	return true
}
