package membership

import (
	"maps"
	"slices"
	"time"

	"gocomm/internal/wire"
)

// agreement is single-decree Paxos over the tree. An epoch has one for reform,
// and one for agree that starts afresh at each round.
//
// The ballot is the leader's rank: the lowest that is not out. Nobody comes back
// within an epoch, so ballots only rise and each has one proposal. A vote is a
// promise, and carries what the voter has accepted, so no ballot needs a prepare
// phase. The leader waits for all who are not out, in both phases, and they must
// be a quorum. Messages state the sender's whole position, so any may be repeated.
type agreement struct {
	reform bool
	round  uint64
	ballot int

	accepted *wire.Proposal
	forced   bool // the leader's voters all waived the quorum
	tookPart bool
	quit     bool

	heard  map[int]*wire.Tally // the latest from each child
	sent   *wire.Tally
	sentTo int
	whole  bool    // sent covered the subtree
	told   rankSet // the children that have this ballot's proposal

	// A decision that is slow is reported on, at a falling rate.
	began   time.Duration
	slowAt  time.Duration
	missing rankSet
}

// Members report who is missing once a decision has taken longer than it does
// when all ranks share a few cores. Sooner, the reports would only slow it down.
const (
	slow        = 10 * time.Millisecond
	slowPerRank = 2 * time.Millisecond
	slowest     = time.Second
)

func (m *Machine) topic(reform bool) *agreement {
	if reform {
		return &m.reform
	}
	return &m.agree
}

func (m *Machine) tree(a *agreement) tree {
	if a.reform {
		return tree{m.size(), m.gone.union(m.leavers)}
	}
	return tree{m.size(), m.gone}
}

func (a *agreement) hear(from int, tally *wire.Tally) {
	if a.heard == nil {
		a.heard = map[int]*wire.Tally{}
	}
	a.heard[from] = tally
}

// resend makes up for messages that may have been lost.
func (a *agreement) resend() { a.sentTo, a.told = -1, nil }

// holding reports whether this member has accepted the current ballot's proposal.
func (a *agreement) holding() bool { return a.accepted != nil && int(a.accepted.Ballot) == a.ballot }

func (m *Machine) follow(a *agreement, t tree) {
	if ballot := t.root(); ballot != a.ballot {
		a.ballot, a.told = ballot, nil
	}
}

func (m *Machine) accept(proposal *wire.Proposal) {
	a := m.topic(proposal.Reform)
	t := m.tree(a)
	m.follow(a, t)
	if proposal.Round == a.round && int(proposal.Ballot) == a.ballot && a.ballot < m.rank && !t.out.has(m.rank) {
		a.accepted, a.tookPart = proposal, true
	}
}

// step does whatever this member's place in the tree calls for.
func (m *Machine) step(a *agreement) {
	vote := m.vote(a)
	if m.ended != nil || vote == nil && len(a.heard) == 0 && a.accepted == nil && a.sent == nil && !a.quit {
		a.slowAt = 0
		return
	}
	t := m.tree(a)
	if t.out.has(m.rank) {
		a.slowAt = 0
		return
	}
	m.follow(a, t)
	a.tookPart = a.tookPart || vote != nil
	if a.began == 0 {
		a.began = m.awake
	}
	subtree, tally := t.subtree(m.rank), m.count(a, t, vote)
	leads := a.ballot == m.rank
	if leads && !a.holding() && rankSet(tally.Voters).covers(subtree) {
		m.propose(a, tally)
	}
	done := rankSet(tally.Voters)
	if a.holding() {
		m.passDown(a, t)
		tally.Acceptors, tally.Accepted = rankSet(tally.Acceptors).with(m.rank), nil
		done = tally.Acceptors
	}
	switch whole := done.covers(subtree); {
	case !leads:
		m.passUp(a, tally, t.parent(m.rank), whole)
	case whole && a.holding() && (a.forced || m.quorum(m.electorate(a)) == nil):
		m.decide(a)
	default:
		m.reportHoldup(a, t, subtree.without(done), tally.Quitters)
	}
}

// count sums up this member's vote and its children's tallies.
func (m *Machine) count(a *agreement, t tree, vote *wire.Tally) *wire.Tally {
	sum := &wire.Tally{Reform: a.reform, Round: a.round, Ballot: uint32(a.ballot), Accepted: a.accepted}
	if vote != nil {
		sum.Voters = span(m.rank, m.rank+1)
		addTally(sum, vote)
	} else if a.quit {
		sum.Quitters = span(m.rank, m.rank+1)
	}
	for _, child := range slices.Sorted(maps.Keys(a.heard)) {
		tally := a.heard[child]
		if child > m.rank && !t.out.has(child) && tally.Round == sum.Round && tally.Ballot == sum.Ballot {
			addTally(sum, tally)
		}
	}
	return sum
}

func addTally(sum, tally *wire.Tally) {
	sum.Voters = rankSet(sum.Voters).union(tally.Voters)
	sum.Quitters = rankSet(sum.Quitters).union(tally.Quitters)
	sum.Acceptors = rankSet(sum.Acceptors).union(tally.Acceptors)
	if tally.Accepted != nil && (sum.Accepted == nil || tally.Accepted.Ballot > sum.Accepted.Ballot) {
		sum.Accepted = tally.Accepted
	}
	sum.Zeros |= tally.Zeros
	if sum.Reformer == 0 {
		sum.Reformer = tally.Reformer
	}
	sum.MinSize = max(sum.MinSize, tally.MinSize)
	sum.Cautious = sum.Cautious || tally.Cautious
	sum.Renamings = append(sum.Renamings, tally.Renamings...)
}

func sameTally(a, b *wire.Tally) bool {
	return a.Ballot == b.Ballot && a.Accepted == b.Accepted && a.Zeros == b.Zeros && a.Reformer == b.Reformer &&
		a.MinSize == b.MinSize && a.Cautious == b.Cautious && slices.Equal(a.Renamings, b.Renamings) &&
		rankSet(a.Voters).equal(b.Voters) && rankSet(a.Quitters).equal(b.Quitters) && rankSet(a.Acceptors).equal(b.Acceptors)
}

// propose adopts a proposal that may have been decided, and else makes its own.
func (m *Machine) propose(a *agreement, tally *wire.Tally) {
	if tally.Cautious && m.quorum(m.electorate(a)) != nil {
		return
	}
	proposal := &wire.Proposal{Reform: a.reform, Round: a.round, Ballot: uint32(a.ballot)}
	switch old := tally.Accepted; {
	case old != nil:
		proposal.Zeros, proposal.Reformer = old.Zeros, old.Reformer
		proposal.Omitted, proposal.Renamings, proposal.Joiners = old.Omitted, old.Renamings, old.Joiners
		proposal.Verdicts = old.Verdicts
	case !a.reform:
		proposal.Zeros, proposal.Reformer = tally.Zeros, tally.Reformer
	case m.nextSize() < int(tally.MinSize):
		return
	default:
		out := m.tree(a).out
		proposal.Omitted, proposal.Renamings, proposal.Joiners = out, tally.Renamings, m.seatApplicants(out)
		proposal.Verdicts = m.verdicts()
		if m.size()-out.count()+len(proposal.Joiners) < int(tally.MinSize) {
			return
		}
	}
	a.accepted, a.forced = proposal, !tally.Cautious
}

func (m *Machine) passDown(a *agreement, t tree) {
	for _, child := range t.children(m.rank) {
		if !a.told.has(child) {
			a.told = a.told.with(child)
			m.send(m.view.Members[child], &wire.Membership{Body: &wire.Membership_Proposal{Proposal: a.accepted}})
		}
	}
}

// passUp sends a whole tally at once, and one that takes a vote back too. A
// partial one only serves to name the missing, so it waits.
func (m *Machine) passUp(a *agreement, tally *wire.Tally, parent int, whole bool) {
	if a.sent != nil && a.sentTo == parent && sameTally(a.sent, tally) {
		a.slowAt, a.whole = 0, whole
		return
	}
	retracts := a.whole && a.sent.Ballot == tally.Ballot && !a.holding()
	if whole || retracts || m.overdue(a) {
		a.sent, a.sentTo, a.whole, a.slowAt = tally, parent, whole, 0
		m.send(m.view.Members[parent], &wire.Membership{Body: &wire.Membership_Tally{Tally: tally}})
	}
}

// overdue starts the timer for a report, and says when that has run out.
func (m *Machine) overdue(a *agreement) bool {
	if a.slowAt == 0 {
		elapsed, usual := m.awake-a.began, slow+time.Duration(m.size())*slowPerRank
		a.slowAt = m.awake + min(max(slow, usual-elapsed, elapsed/8), slowest)
	}
	return m.due(a.slowAt)
}

// reportHoldup names those that never came, rather than those that tired of waiting for them.
func (m *Machine) reportHoldup(a *agreement, t tree, missing, quitters rankSet) {
	if !quitters.covers(missing) {
		missing = missing.without(quitters)
	}
	if missing.equal(a.missing) {
		a.slowAt = 0
	} else if m.overdue(a) {
		a.slowAt = 0
		m.spreadHoldup(a, t, &wire.Holdup{Reform: a.reform, Round: a.round, Missing: missing})
	}
}

func (m *Machine) heldUp(from int, holdup *wire.Holdup) {
	if a := m.topic(holdup.Reform); holdup.Round == a.round && from < m.rank {
		m.spreadHoldup(a, m.tree(a), holdup)
	}
}

func (m *Machine) spreadHoldup(a *agreement, t tree, holdup *wire.Holdup) {
	a.missing = holdup.Missing
	for _, child := range t.children(m.rank) {
		m.send(m.view.Members[child], &wire.Membership{Body: &wire.Membership_Holdup{Holdup: holdup}})
	}
}

func (m *Machine) decide(a *agreement) {
	a.slowAt = 0
	if a.reform {
		m.conclude(a.accepted, local)
	} else {
		m.learnAgreed(a.accepted, local)
	}
}
