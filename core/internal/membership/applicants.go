package membership

import (
	"cmp"
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"

	"gocomm/internal/wire"
)

// applicant is a joiner as the members know it. Its contact and the leader watch it.
type applicant struct {
	fact   *wire.Applicant
	direct bool // it applied to this member
	told   bool // the application has had its event
	// stale: it was withdrawn before this epoch. The record only stops late news from reviving it.
	stale bool
}

// referrals is how many other members a joiner is told of.
const referrals = 8

func (m *Machine) applicant(incarnation uint64) *applicant {
	for _, a := range m.applicants {
		if a.fact.Member.Incarnation == incarnation {
			return a
		}
	}
	return nil
}

// Joiners lists the processes that wait to be admitted.
func (m *Machine) Joiners() []*wire.Member {
	var waiting []*wire.Member
	for _, a := range m.applicants {
		if !a.fact.Withdrawn {
			waiting = append(waiting, a.fact.Member)
		}
	}
	return waiting
}

// consider answers a joiner's ping.
func (m *Machine) consider(from uint64, ping *wire.Ping) {
	joiner := ping.Applicant.Member
	if joiner == nil || joiner.Incarnation != from {
		return
	}
	if m.ended != nil || m.finalizing || m.outlived != 0 {
		m.pong(caller(from), &wire.Pong{Sent: ping.Sent, Refused: true, Contacts: m.refer()})
		return
	}
	if why := m.objection(joiner); why != "" {
		m.pong(caller(from), &wire.Pong{Sent: ping.Sent, Refused: true, Misfit: why})
		m.withdraw(from)
		return
	}
	m.pong(caller(from), &wire.Pong{Sent: ping.Sent, Contacts: m.refer()})
	if rank := m.rankOf(from); rank >= 0 {
		if !m.gone.has(rank) {
			m.sendView(caller(from))
		}
		return
	}
	if a := m.applicant(from); a == nil || a.fact.Withdrawn {
		fact := &wire.Applicant{Member: joiner, Attempt: ping.Applicant.Attempt}
		for _, other := range m.applicants {
			fact.Order = max(fact.Order, other.fact.Order+1)
		}
		m.learnApplicant(fact, local)
	}
	if a := m.applicant(from); a != nil && !a.direct {
		a.direct, m.rewire = true, true
	}
}

// objection says why a joiner does not fit those who stay, or those who applied before it.
func (m *Machine) objection(joiner *wire.Member) string {
	if m.misfit == nil || m.rankOf(joiner.Incarnation) >= 0 {
		return ""
	}
	others := m.Joiners()
	if at := slices.IndexFunc(others, func(other *wire.Member) bool { return other.Incarnation == joiner.Incarnation }); at >= 0 {
		others = others[:at]
	}
	for rank := range span(0, m.size()).without(m.gone.union(m.leavers)).all() {
		others = append(others, m.view.Members[rank])
	}
	for _, other := range others {
		if why := m.misfit(joiner, other); why != "" {
			return why
		}
	}
	return ""
}

// refer picks members from all over the view, so that they do not share a host.
func (m *Machine) refer() []*wire.Member {
	var contacts []*wire.Member
	others := span(0, m.size()).without(m.gone.with(m.rank)).list()
	for i, n := 0, min(len(others), referrals); i < n; i++ {
		contacts = append(contacts, m.view.Members[others[i*len(others)/n]])
	}
	return contacts
}

func (m *Machine) learnApplicant(fact *wire.Applicant, from int) {
	if fact.GetMember() == nil {
		return
	}
	joiner := fact.Member
	a := m.applicant(joiner.Incarnation)
	if a != nil && (fact.Attempt < a.fact.Attempt || fact.Attempt == a.fact.Attempt && (a.fact.Withdrawn || !fact.Withdrawn)) {
		return
	}
	if a == nil {
		if m.rankOf(joiner.Incarnation) >= 0 {
			return
		}
		a = &applicant{}
		m.applicants = append(m.applicants, a)
	}
	if m.exits[joiner.Incarnation] != nil && !fact.Withdrawn {
		fact, from = withdrawn(fact), local
	}
	if !fact.Withdrawn && !a.told {
		a.told = true
		m.event(Joiner, -1, describeJoiner(joiner))
	}
	a.fact, a.stale, a.direct, m.rewire = fact, false, a.direct && !fact.Withdrawn, true
	news := m.fresh.add(from)
	news.Applicants = append(news.Applicants, fact)
	if rank, ok := rankOfSlot(m.view, joiner.Slot); ok && !fact.Withdrawn && m.gone.has(rank) {
		m.learn(&wire.Verdict{Rank: uint32(rank), Restarted: true}, local)
		m.seekSuccessor(rank)
	}
}

func describeJoiner(joiner *wire.Member) string {
	if joiner.Slot < 0 {
		return fmt.Sprintf("a process (%s) waits to join", joiner.Where())
	}
	return fmt.Sprintf("a process (%s) waits to join as member %d", joiner.Where(), joiner.Slot)
}

func withdrawn(fact *wire.Applicant) *wire.Applicant {
	return &wire.Applicant{Member: fact.Member, Attempt: fact.Attempt, Order: fact.Order, Withdrawn: true}
}

// withdraw strikes a joiner off. If it lives, its next ping puts it back.
func (m *Machine) withdraw(incarnation uint64) {
	if a := m.applicant(incarnation); a != nil {
		m.learnApplicant(withdrawn(a.fact), local)
	}
}

// dismissApplicants sends the joiners that applied here on to other members.
func (m *Machine) dismissApplicants() {
	for _, a := range m.applicants {
		if a.direct {
			a.direct, m.rewire = false, true
			m.pong(caller(a.fact.Member.Incarnation), &wire.Pong{Refused: true, Contacts: m.refer()})
		}
	}
}

func (m *Machine) watchApplicants() {
	leads := m.tree(&m.reform).root() == m.rank && !m.finalizing
	for _, a := range m.applicants {
		if joiner := a.fact.Member; !a.fact.Withdrawn && (a.direct || leads) {
			m.watch(joiner, -1).wanted = true
		} else if w := m.watches.find(joiner.Incarnation); w != nil {
			w.wanted = false
		}
	}
}

func (m *Machine) slotClaimed(slot int32) bool {
	return slices.ContainsFunc(m.Joiners(), func(joiner *wire.Member) bool { return joiner.Slot == slot })
}

// nextSize is the size that a reform would give now.
func (m *Machine) nextSize() int {
	return m.size() - m.gone.union(m.leavers).count() + len(m.Joiners())
}

// seatApplicants gives each joiner a slot: the one that it asks for, if that is
// free and no later joiner asks for it, and else the lowest free one.
func (m *Machine) seatApplicants(omitted rankSet) []*wire.Member {
	var queue []*wire.Applicant
	for _, a := range m.applicants {
		// Two that applied to different members may not fit each other.
		if !a.fact.Withdrawn && m.objection(a.fact.Member) == "" {
			queue = append(queue, a.fact)
		}
	}
	slices.SortStableFunc(queue, func(a, b *wire.Applicant) int { return cmp.Compare(a.Order, b.Order) })
	taken := map[int32]bool{}
	take := func(slot int32) bool {
		if rank, held := rankOfSlot(m.view, slot); slot < 0 || taken[slot] || held && !omitted.has(rank) {
			return false
		}
		taken[slot] = true
		return true
	}
	seated := make([]*wire.Member, len(queue))
	for i, fact := range slices.Backward(queue) {
		if take(fact.Member.Slot) {
			seated[i] = fact.Member
		}
	}
	slot := int32(0)
	for i, fact := range queue {
		if seated[i] == nil {
			for !take(slot) {
				slot++
			}
			seated[i] = proto.CloneOf(fact.Member)
			seated[i].Slot = slot
		}
	}
	return seated
}

// carryApplicants keeps the joiners that missed the decision for the next one.
func (m *Machine) carryApplicants() {
	m.applicants = slices.DeleteFunc(m.applicants, func(a *applicant) bool {
		return a.stale || m.rankOf(a.fact.Member.Incarnation) >= 0
	})
	for _, a := range m.applicants {
		// The job must hear that another reform is due: now, or if one that was struck off comes back.
		if a.stale, a.told = a.fact.Withdrawn, !a.fact.Withdrawn; a.told {
			m.event(Joiner, -1, describeJoiner(a.fact.Member))
		}
	}
}
