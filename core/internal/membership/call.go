package membership

import (
	"bytes"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"gocomm/internal/status"
	"gocomm/internal/wire"
)

// Result is the end of a call: Agree's bits, the view of Join or Reform, or an error.
type Result struct {
	Bits uint64
	View *wire.View
	Err  *status.Error
	// NoContact: no contact will take this joiner.
	NoContact bool
}

// call is the pending Agree or Reform, or a Join if it has no vote.
type call struct {
	vote       *wire.Tally
	hopelessAt time.Duration // when it fails for want of a quorum
}

// Busy reports whether a call is pending. No other may start then.
func (m *Machine) Busy() bool { return m.call != nil }

// Agree starts a vote on bits. Host.Done ends it, perhaps before Agree returns.
func (m *Machine) Agree(epoch int64, bits uint64, force bool) {
	m.begin()
	if m.start(epoch, &wire.Tally{Zeros: ^bits, Cautious: !force}) {
		m.open(m.agree.round+1, local)
	}
	m.settle()
}

// Reform starts a vote for the next view. Host.Done ends it, perhaps before Reform returns.
func (m *Machine) Reform(epoch int64, minSize int, force bool, progress Progress, names [][]byte) {
	m.begin()
	vote := &wire.Tally{Reform: true, MinSize: uint32(min(max(minSize, 0), math.MaxInt32)), Cautious: !force}
	if m.start(epoch, vote) {
		if !slices.EqualFunc(names, m.view.Members[m.rank].Names, bytes.Equal) {
			vote.Renamings = []*wire.Renaming{{Rank: uint32(m.rank), Names: names}}
		}
		cause := causeOf(m.reformError(m.rank), progress)
		cause.Fatal = true
		m.merge(cause, local)
	}
	m.settle()
}

func (m *Machine) reformError(rank int) *status.Error {
	return status.Blame(status.Aborted, rank, "%s started a reform", m.view.Describe(rank))
}

func (m *Machine) start(epoch int64, vote *wire.Tally) bool {
	m.call = &call{vote: vote}
	switch {
	case m.ended != nil:
		m.finish(Result{Err: m.ended})
	case m.view != nil && epoch == m.number():
		return true
	case vote.Reform && epoch >= 0 && epoch+1 == m.number():
		m.finish(Result{View: m.view})
	default:
		m.finish(Result{Err: status.Errorf(status.InvalidArgument, "epoch %d is not the current one, which is %d", epoch, m.number())})
	}
	return false
}

func (m *Machine) finish(result Result) {
	if m.call != nil {
		m.call = nil
		m.host.Done(result)
	}
}

// Cancel takes the pending call back, with no Done. A decision that already
// counted its vote still stands.
func (m *Machine) Cancel() {
	m.begin()
	m.retract()
	m.call = nil
	m.settle()
}

func (m *Machine) retract() {
	if m.joining != nil {
		m.stopJoining()
	} else if m.call != nil {
		m.topic(m.call.vote.Reform).quit = true
	}
}

// vote is this member's, or nil. One that is in reform answers an open round of
// agree by saying so, which fails that round alike for all who called it.
func (m *Machine) vote(a *agreement) *wire.Tally {
	switch {
	case m.call == nil:
		return nil
	case m.call.vote.Reform == a.reform:
		return m.call.vote
	case !a.reform && m.opened > a.round:
		return &wire.Tally{Reformer: uint32(m.rank) + 1, Cautious: m.call.vote.Cautious}
	}
	return nil
}

// open lets every member know that a round of agree waits for it.
func (m *Machine) open(rounds uint64, from int) {
	if rounds > m.opened {
		m.opened = rounds
		m.fresh.add(from).Agreements = rounds
	}
}

func (m *Machine) learnAgreed(outcome *wire.Proposal, from int) {
	a := &m.agree
	if outcome == nil || outcome.Round < a.round || outcome.Round == math.MaxUint64 {
		return
	}
	current := outcome.Round == a.round
	for child, tally := range a.heard {
		if tally.Round <= outcome.Round {
			delete(a.heard, child)
		}
	}
	*a = agreement{round: outcome.Round + 1, heard: a.heard}
	m.agreed, m.fresh.add(from).Agreed = outcome, outcome
	m.open(a.round, from)
	if m.call == nil || m.call.vote.Reform {
		return
	}
	switch reformer := int(outcome.Reformer) - 1; {
	case current && m.isRank(reformer) && reformer != m.rank:
		m.finish(Result{Err: m.reformError(reformer)})
	case current && outcome.Reformer == 0 && m.call.vote.Zeros&^outcome.Zeros == 0:
		m.finish(Result{Bits: ^outcome.Zeros})
	default:
		// The round counted an earlier call, which gave up. This one belongs to the next.
		m.open(a.round+1, local)
	}
}

// checkCall ends what cannot succeed.
func (m *Machine) checkCall() {
	if m.ended != nil {
		return
	}
	if m.finalizing && m.opened > m.agree.round && !m.evicted {
		m.evicted = true
		m.host.Evicted()
	}
	c := m.call
	switch {
	case c != nil && c.vote.Reform && m.leaving != nil:
		m.omitSelf()
	case m.outlived != 0 && (c != nil || m.due(m.outlived)):
		m.exclude("it announced its leave, and the others have reformed")
	case c != nil && c.vote.Cautious:
		m.checkQuorum(c)
	}
}

// checkQuorum allows a moment for proofs that are on their way, and for word
// from the silent that they have gone on without us.
func (m *Machine) checkQuorum(c *call) {
	const inquiries = 3
	err := m.quorum(m.electorate(m.topic(c.vote.Reform)))
	switch {
	case err == nil:
		c.hopelessAt = 0
	case m.due(c.hopelessAt):
		if m.gone.has(err.Rank) {
			err = status.Blame(err.Code, err.Rank, "%s; %s", err.Message, m.goneError(err.Rank).Message)
		}
		m.retract()
		m.finish(Result{Err: err})
	case c.hopelessAt == 0:
		c.hopelessAt = m.awake + m.moment()
		asked := 0
		for rank := range m.gone.all() {
			m.seekSuccessor(rank)
			if m.fates[rank].verdict.Kind == wire.Verdict_SILENT && asked < inquiries {
				asked++
				m.askForView(m.view.Members[rank])
			}
		}
	}
}

// Awaited lists the members that the pending Agree or Reform is known to wait
// for, and counts the joiners that it lacks.
func (m *Machine) Awaited() (ranks []int, joiners int) {
	if m.call == nil || m.call.vote == nil {
		return nil, 0
	}
	a := m.topic(m.call.vote.Reform)
	others := span(0, m.size()).without(m.tree(a).out.with(m.rank))
	return others.without(others.without(a.missing)).list(), max(0, int(m.call.vote.MinSize)-m.nextSize())
}

// Waiting says whom or what the pending call waits for, and which rank is at fault, if any.
func (m *Machine) Waiting() (rank int, text string) {
	if m.call == nil || m.call.vote == nil {
		return status.NoRank, m.joining.waiting()
	}
	a := m.topic(m.call.vote.Reform)
	var reasons []string
	if have, want := m.nextSize(), int(m.call.vote.MinSize); have < want {
		reasons = append(reasons, fmt.Sprintf("joiners: it has %d of the %d members that it needs", have, want))
	}
	rank = status.NoRank
	switch missing, _ := m.Awaited(); {
	case len(missing) == 1:
		rank, reasons = missing[0], append(reasons, m.view.Describe(missing[0]))
	case len(missing) > 1:
		rank, reasons = missing[0], append(reasons, status.Ranks(missing))
	case len(reasons) > 0:
	case a.ballot != m.rank && m.isRank(a.ballot) && a.missing == nil:
		reasons = append(reasons, fmt.Sprintf("a decision by %s", m.view.Describe(a.ballot)))
	default:
		reasons = append(reasons, "the other members, or the joiners that one of them asks for")
	}
	return rank, strings.Join(reasons, ", and for ")
}
