package membership

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"gocomm/internal/status"
	"gocomm/internal/wire"
)

// Found starts a founding member. It reports whether the view is valid, and holds this process.
func (m *Machine) Found(view *wire.View) bool {
	m.begin()
	defer m.settle()
	if m.view != nil || m.ended != nil || !m.holdsUs(view) {
		return false
	}
	m.attempt = 0
	m.install(view, m.firstLease())
	return true
}

func (m *Machine) holdsUs(view *wire.View) bool {
	slot := int32(-1)
	for _, member := range view.GetMembers() {
		if member == nil || member.Slot <= slot {
			return false
		}
		slot = member.Slot
	}
	return view.GetEpoch() > m.number() && rankIn(view, m.self.GetIncarnation()) >= 0
}

// conclude ends the epoch with the proposal that was decided. Both the old and
// the new neighbours get it ahead of anything from the next epoch.
func (m *Machine) conclude(decided *wire.Proposal, from int) {
	omitted := rankSet(decided.Omitted)
	if omitted.has(m.rank) {
		m.leftOut(m.number() + 1)
		return
	}
	next := nextView(m.view, decided)
	if !m.holdsUs(next) {
		return
	}
	for _, verdict := range decided.Verdicts {
		if omitted.has(int(verdict.GetRank())) {
			m.learn(verdict, from)
		}
	}
	var told rankSet
	for _, w := range m.watches.list {
		if w.neighbour {
			told = told.with(w.rank)
		}
	}
	for _, rank := range neighbours(len(next.Members), nil, nil, rankIn(next, m.self.Incarnation)) {
		if old, ok := rankOfSlot(m.view, next.Members[rank].Slot); ok && !omitted.has(old) {
			told = told.with(old)
		}
	}
	message := m.stamp(&wire.Membership{Body: &wire.Membership_Decided{Decided: decided}})
	for rank := range told.without(m.gone).all() {
		if rank != from && (!omitted.has(rank) || !m.leavers.has(rank)) {
			m.host.Send(m.view.Members[rank], message)
		}
	}
	m.install(next, m.carriedLease(next))
}

func rankOfSlot(view *wire.View, slot int32) (int, bool) {
	return slices.BinarySearchFunc(view.Members, slot, func(member *wire.Member, slot int32) int {
		return cmp.Compare(member.Slot, slot)
	})
}

func nextView(view *wire.View, decided *wire.Proposal) *wire.View {
	members := append(make([]*wire.Member, 0, len(view.Members)+len(decided.Joiners)), view.Members...)
	for _, renaming := range decided.Renamings {
		if rank := int(renaming.GetRank()); rank < len(members) {
			members[rank] = proto.CloneOf(members[rank])
			members[rank].Names = renaming.GetNames()
		}
	}
	kept := members[:0]
	for rank, member := range members {
		if !rankSet(decided.Omitted).has(rank) {
			kept = append(kept, member)
		}
	}
	if len(decided.Joiners) > 0 {
		kept = append(kept, decided.Joiners...)
		slices.SortFunc(kept, func(a, b *wire.Member) int { return cmp.Compare(a.GetSlot(), b.GetSlot()) })
	}
	return &wire.View{Epoch: view.Epoch + 1, Members: kept, Job: view.Job}
}

// catchUp takes a view that this process missed the decision on, or has been admitted to.
func (m *Machine) catchUp(view *wire.View) {
	if (m.view != nil || m.joining != nil) && m.holdsUs(view) {
		m.install(view, m.carriedLease(view))
	}
}

// carriedLease is what the new neighbours inherit from the old ones that are still members.
func (m *Machine) carriedLease(next *wire.View) time.Duration {
	if m.view == nil {
		return m.firstLease()
	}
	lease := m.now + m.interval()
	for _, w := range m.watches.list {
		if w.rank >= 0 && rankOfMember(next, w.peer) >= 0 {
			lease = min(lease, w.lease)
		}
	}
	return lease
}

// rankOfMember finds a member of another view of the job in this one, or returns -1.
func rankOfMember(view *wire.View, member *wire.Member) int {
	if rank, ok := rankOfSlot(view, member.Slot); ok && view.Members[rank].Incarnation == member.Incarnation {
		return rank
	}
	return -1
}

func (m *Machine) install(view *wire.View, lease time.Duration) {
	old := m.epoch
	m.lastAgreed, m.joining = old.agreed, nil
	m.epoch = epoch{
		view: view, rank: rankIn(view, m.self.Incarnation),
		fates: map[int]*fate{}, intents: map[int]*wire.Intent{}, reform: agreement{reform: true},
	}
	// A random phase keeps the pings of a job from all coming at once.
	m.nextBeat = m.awake + 1 + time.Duration(m.random.Int64N(int64(m.beat())))
	m.host.Installed(view)
	if m.call != nil && m.call.vote != nil && !m.call.vote.Reform {
		m.finish(Result{Err: status.Errorf(status.Aborted, "the job has reformed into epoch %d", view.Epoch)})
	}
	m.carryWatches(&old)
	m.carryApplicants()
	m.carryFacts(&old)
	m.carryDeviceFaults(&old)
	m.repair()
	for _, w := range m.watches.list {
		if !w.answered {
			w.lease = min(w.lease, lease)
		}
	}
	m.finish(Result{View: view})

	early := m.early
	m.early = nil
	for _, letter := range early {
		m.receive(letter.from, letter.message)
	}
}

func (m *Machine) carryWatches(old *epoch) {
	for _, w := range m.watches.list {
		wasMember := w.rank >= 0
		if wasMember {
			w.rank = rankOfMember(m.view, w.peer)
		} else if w.rank = m.rankOf(w.peer.Incarnation); w.rank >= 0 && old.view != nil {
			m.sendView(w.peer)
		}
		if w.rank >= 0 {
			w.peer = m.view.Members[w.rank]
		}
		w.neighbour, w.swept, w.held = false, false, nil
		w.suspect = w.suspect && w.rank >= 0
		w.wanted = w.wanted && w.rank < 0 && old.view != nil
	}
}

// carryFacts keeps what is known of members that the decision came too soon to omit.
func (m *Machine) carryFacts(old *epoch) {
	for was := range old.leavers.all() {
		if rank := rankOfMember(m.view, old.view.Members[was]); rank >= 0 {
			m.recordIntent(&wire.Intent{Rank: uint32(rank), Reason: old.intents[was].Reason, Proof: true, Abstains: true}, local)
		}
	}
	for was := range old.gone.all() {
		if rank := rankOfMember(m.view, old.view.Members[was]); rank >= 0 {
			verdict := proto.CloneOf(old.fates[was].verdict)
			verdict.Rank = uint32(rank)
			m.condemn(verdict, local)
			m.fates[rank].lease = min(m.fates[rank].lease, old.fates[was].lease)
			m.fates[rank].vanished = old.fates[was].vanished
		}
	}
}

// receiveEarly keeps a message for an epoch that is not installed yet.
func (m *Machine) receiveEarly(from uint64, message *wire.Membership) {
	if ping := message.GetPing(); ping != nil && ping.Applicant == nil {
		m.answer(caller(from), ping)
		if m.view != nil || m.joining != nil {
			m.askForView(caller(from))
		}
	} else if len(m.early) < maxEarly {
		m.early = append(m.early, letter{from, message})
	}
}

// receiveStale helps a member that is behind, and tells any other process that it is out.
func (m *Machine) receiveStale(from uint64, message *wire.Membership) {
	asks := message.GetPing() != nil || message.GetBehind()
	farewell := message.GetNews().GetFarewell()
	if !asks && farewell == nil && message.GetNews().GetAgreements() == 0 {
		return
	}
	switch rank := m.rankOf(from); {
	case rank < 0:
		if farewell == nil && message.Epoch >= 0 {
			dismissal := &wire.Dismissal{Answer: true, Quorate: true}
			if message.Epoch+1 == m.number() {
				dismissal.Agreed = m.lastAgreed
			}
			m.send(caller(from), &wire.Membership{Body: &wire.Membership_Dismissal{Dismissal: dismissal}})
		}
	case farewell != nil:
		m.merge(causeOf(m.describe(rank, farewell), Progress{}), local)
		m.learnLeft(rank, farewell)
	case !asks:
	case message.GetBehind() || m.gone.has(rank):
		m.sendView(caller(from))
	default:
		m.answer(caller(from), message.GetPing())
	}
}

func (m *Machine) askForView(peer *wire.Member) {
	m.send(peer, &wire.Membership{Body: &wire.Membership_Behind{Behind: true}})
}

func (m *Machine) sendView(to *wire.Member) {
	m.send(to, &wire.Membership{Body: &wire.Membership_View{View: m.view}})
}

// dismiss tells a member of this epoch that we hold it lost.
func (m *Machine) dismiss(rank int, answer bool) {
	m.send(m.view.Members[rank], &wire.Membership{Body: &wire.Membership_Dismissal{Dismissal: &wire.Dismissal{
		Verdict: m.fates[rank].verdict, Answer: answer, Quorate: m.quorum(m.electorate(&m.reform)) == nil,
	}}})
}

// dismissed weighs a peer's word that this member is out. Within one epoch that
// peer may itself be the one that is cut off, and must not take the others with it.
func (m *Machine) dismissed(from uint64, message *wire.Membership) {
	rank, dismissal := m.rankOf(from), message.GetDismissal()
	switch {
	case rank < 0 || message.Epoch < m.number():
	case message.Epoch > m.number() && dismissal.Verdict == nil:
		m.learnAgreed(dismissal.Agreed, local)
		m.leftOut(message.Epoch)
	case m.dazed() || dismissal.Answer && dismissal.Quorate && !m.gone.has(rank):
		m.exclude(fmt.Sprintf("%s holds it lost%s", m.view.Describe(rank), because(status.Printable(dismissal.Verdict.GetHow()))))
	case dismissal.Answer:
		m.learn(&wire.Verdict{Rank: uint32(rank), How: fmt.Sprintf("it has lost touch with rank %d", m.rank)}, local)
	}
}

// leftOut: there is a later epoch without this member. One that announced its
// leave was not waited for, so it gets the time to finish the call that it is in.
func (m *Machine) leftOut(epoch int64) {
	if m.leaving == nil {
		m.exclude(fmt.Sprintf("the others held it lost, and have gone on to epoch %d", epoch))
	} else if m.outlived == 0 {
		m.outlived = m.awake + m.interval()
	}
}
