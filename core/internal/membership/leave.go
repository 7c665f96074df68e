package membership

import (
	"fmt"
	"slices"

	"gocomm/internal/status"
	"gocomm/internal/wire"
)

// Progress is how many collectives and full fences a rank has behind it.
type Progress struct{ Collectives, Fences uint64 }

// AnnounceLeave takes this member out of every reform from now on. It still takes part in agree.
func (m *Machine) AnnounceLeave(reason string) {
	m.begin()
	if m.ended == nil && m.view != nil && m.leaving == nil {
		abstains := !m.reform.tookPart
		m.leaving = &wire.Intent{
			Rank: uint32(m.rank), Reason: status.Printable(reason),
			Abstains: abstains, Proof: abstains || m.undivided(),
		}
		m.learnIntent(m.leaving, local)
	}
	m.settle()
}

// Leaving reports whether AnnounceLeave has been called.
func (m *Machine) Leaving() bool { return m.leaving != nil }

func (m *Machine) learnIntent(intent *wire.Intent, from int) {
	rank := int(intent.GetRank())
	if intent == nil || !m.isRank(rank) || m.leavers.has(rank) || rank == m.rank && m.leaving == nil {
		return
	}
	m.recordIntent(intent, from)
}

func (m *Machine) recordIntent(intent *wire.Intent, from int) {
	rank := int(intent.Rank)
	m.intents[rank], m.leavers, m.rewire = intent, m.leavers.with(rank), true
	news := m.fresh.add(from)
	news.Intents = append(news.Intents, intent)
	// The leaver gets the event too: a signal handler may have announced for it.
	m.event(Leaving, rank, m.view.Describe(rank)+" is about to leave"+because(status.Printable(intent.Reason)))
}

// Leave ends this member's part, and floods that. The host writes the message
// that it returns last on every connection. Without a view, that message is empty.
func (m *Machine) Leave(reason string, progress Progress) *wire.Membership {
	m.begin()
	defer m.settle()
	if m.view == nil {
		m.end(status.Errorf(status.Cancelled, "this process has left"))
		return m.stamp(&wire.Membership{})
	}
	if m.parting != nil {
		return m.parting
	}
	farewell := m.farewell(reason)
	err := m.describe(m.rank, farewell)
	if m.ended != nil {
		// It was excluded: what it believes of the others is no news to spread.
		return m.wrap(&wire.News{Farewell: farewell, Causes: []*wire.Cause{causeOf(err, progress)}})
	}
	m.merge(causeOf(err, progress), local)
	m.depart(farewell)
	m.end(err)
	return m.parting
}

func causeOf(err *status.Error, progress Progress) *wire.Cause {
	return &wire.Cause{
		Status: uint32(err.Code), Rank: int32(err.Rank), Text: err.Message,
		SparedCollectives: progress.Collectives, SparedFences: progress.Fences,
	}
}

func (m *Machine) farewell(reason string) *wire.Verdict {
	return &wire.Verdict{Rank: uint32(m.rank), Kind: wire.Verdict_LEFT, How: status.Printable(reason), Proof: m.undivided()}
}

// depart sends the farewell with all that is known, so that no peer takes this
// member for the first cause if it was not.
func (m *Machine) depart(farewell *wire.Verdict) {
	news := m.facts()
	news.Farewell = farewell
	m.parting = m.wrap(news)
	for _, w := range m.watches.list {
		if w.neighbour {
			m.host.Send(w.peer, m.parting)
		}
	}
}

// receiveFarewell takes all of a leaver's news but its accusations, which it can no longer confirm.
func (m *Machine) receiveFarewell(from int, news *wire.News) {
	if !m.gone.has(from) {
		m.apply(&wire.News{
			Causes: news.Causes, Intents: news.Intents, Applicants: news.Applicants,
			Agreements: news.Agreements, Agreed: news.Agreed, DeviceFaults: news.DeviceFaults,
			Verdicts: slices.DeleteFunc(slices.Clone(news.Verdicts), m.isAccusation),
		}, from)
	}
	m.learnLeft(from, news.Farewell)
}

func (m *Machine) learnLeft(rank int, farewell *wire.Verdict) {
	m.learn(&wire.Verdict{Rank: uint32(rank), Kind: wire.Verdict_LEFT, How: farewell.How, Proof: farewell.Proof}, rank)
}

// Finalizing says that this member waits in finalize, and will not agree or reform again.
func (m *Machine) Finalizing() {
	m.begin()
	m.finalizing = true
	if m.ended == nil && m.view != nil {
		m.dismissApplicants()
	}
	m.settle()
}

// Finished ends this member's part once every member is in finalize. The host
// writes the message that it returns last on every connection.
func (m *Machine) Finished() *wire.Membership {
	m.begin()
	defer m.settle()
	m.end(status.Errorf(status.Cancelled, "this rank has finalized"))
	return m.stamp(&wire.Membership{Body: &wire.Membership_Finished{Finished: true}})
}

func (m *Machine) peerFinished(from uint64, message *wire.Membership) {
	if rank := m.rankOf(from); rank >= 0 && message.Epoch == m.number() {
		m.finished = m.finished.with(rank)
		m.forget(from)
	}
}

// omitSelf ends the reform of a member that has announced its leave.
func (m *Machine) omitSelf() {
	m.depart(m.farewell(m.leaving.Reason))
	m.exclude(fmt.Sprintf("it announced its leave%s", because(m.leaving.Reason)))
}

// Expel ends this member's part on the rendezvous's word, which every member gets.
func (m *Machine) Expel(err *status.Error) {
	m.begin()
	if m.ended == nil {
		m.expel(err)
	}
	m.settle()
}

func (m *Machine) exclude(why string) {
	m.expel(status.Errorf(status.Excluded, "%s is no longer a member: %s", m.view.Describe(m.rank), why))
}

func (m *Machine) expel(err *status.Error) {
	m.host.Excluded(err)
	m.end(err)
}

func (m *Machine) end(why *status.Error) {
	if m.ended != nil {
		return
	}
	m.ended = why
	if m.view != nil {
		m.dismissApplicants()
	}
	m.unwatch(func(*watch) bool { return true })
	m.early, m.joining = nil, nil
	m.finish(Result{Err: why})
}
