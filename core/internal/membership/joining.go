package membership

import (
	"fmt"
	"slices"
	"time"

	"gocomm/internal/status"
	"gocomm/internal/wire"
)

// joining is a joiner's own side. It pings one contact, which floods its
// application, and turns to another when that one fails, refuses or is slow.
type joining struct {
	untried []*wire.Member
	known   map[uint64]bool
	contact *wire.Member  // the last that answered
	lease   time.Duration // the last that a contact granted, which outlives that contact
}

// Join applies to a running job. Host.Done ends it, perhaps before Join returns.
func (m *Machine) Join(contacts []*wire.Member) {
	m.begin()
	m.call = &call{}
	switch {
	case m.ended != nil:
		m.finish(Result{Err: m.ended})
	case m.view != nil:
		m.finish(Result{View: m.view})
	default:
		m.joining = &joining{lease: -never, known: map[uint64]bool{m.self.GetIncarnation(): true}}
		m.addContacts(contacts)
	}
	m.settle()
}

// addContacts shuffles them, so that many joiners do not all burden one member.
func (m *Machine) addContacts(contacts []*wire.Member) {
	j := m.joining
	for _, i := range m.random.Perm(len(contacts)) {
		if contact := contacts[i]; len(contact.GetAddresses()) > 0 && !j.known[contact.Incarnation] {
			j.known[contact.Incarnation] = true
			j.untried = append(j.untried, contact)
		}
	}
}

func (m *Machine) seekContact() {
	j := m.joining
	if j == nil || slices.ContainsFunc(m.watches.list, func(w *watch) bool { return w.asked == 0 || m.awake-w.asked < m.beat() }) {
		return
	}
	if len(j.untried) > 0 {
		m.watch(j.untried[0], -1).wanted = true
		j.untried = j.untried[1:]
	} else if len(m.watches.list) == 0 {
		m.stopJoining()
		m.finish(Result{NoContact: true})
	}
}

func (m *Machine) contactAnswered(w *watch, pong *wire.Pong) {
	m.addContacts(pong.Contacts)
	switch {
	case pong.Misfit != "":
		m.stopJoining()
		m.finish(Result{Err: status.Errorf(status.Unsupported, "%s", status.Printable(pong.Misfit))})
	case pong.Refused:
		m.forget(w.peer.Incarnation)
	default:
		m.joining.contact, m.joining.lease = w.peer, w.lease
	}
}

func (m *Machine) stopJoining() {
	m.joining = nil
	m.unwatch(func(*watch) bool { return true })
}

func (j *joining) waiting() string {
	if j == nil || j.contact == nil {
		return "an answer from a member of the running job"
	}
	return fmt.Sprintf("the members of the running job to reform, and so admit this process; its contact is member %d (%s)",
		j.contact.Slot, j.contact.Where())
}
