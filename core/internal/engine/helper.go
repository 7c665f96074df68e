package engine

import "time"

// The helper looks in this often while callers come and go. It never costs them
// a wake-up then: it is they who ring for it, and only after a long quiet.
const (
	minNap = 500 * time.Microsecond
	maxNap = 4 * time.Millisecond
)

// help serves the links while no caller is inside: it moves pending requests on,
// takes in what arrives unasked, and answers peers that say that they wait.
func (e *Engine) help() {
	defer close(e.helperDone)
	h := helper{Engine: e, nap: minNap}
	timer := time.NewTimer(minNap)
	defer timer.Stop()
	for {
		switch action, limit := h.look(); action {
		case helperExits:
			return
		case helperWorks:
		case helperNaps:
			timer.Reset(h.nap)
			h.nap = min(2*h.nap, maxNap)
			select {
			case <-timer.C:
			case <-e.closing:
			}
		default:
			e.poller.sleepHelper(action == helperWatches, limit)
		}
	}
}

type helper struct {
	*Engine
	seen uint64 // visits, at its last look
	nap  time.Duration
}

type helperAction int

const (
	helperNaps helperAction = iota
	helperWorks
	helperWatches // sleeps until a link needs it
	helperRests   // sleeps until the driver leaves
	helperExits
)

func (h *helper) look() (helperAction, time.Duration) {
	if h.knocking.Load() > 0 {
		yield()
		return helperWorks, 0
	}
	if !h.mu.TryLock() {
		return helperNaps, 0
	}
	defer h.mu.Unlock()
	visited := h.visits != h.seen
	h.seen, h.parked = h.visits, false
	switch {
	case h.closed != nil:
		return helperExits, 0
	case h.sleeping:
		h.parked = true
		return helperRests, forever
	case h.driven || len(h.followers) > 0:
		return helperNaps, 0
	case visited && h.pending.count == 0:
		h.sweep() // Calls that never wait, such as a root's broadcasts, read no link.
		return helperNaps, 0
	}
	h.nap = minNap
	now := h.now()
	h.tick(now)
	if h.sweep() || h.pull() || !h.arm() {
		return helperWorks, 0
	}
	h.parked = true
	return helperWatches, min(h.due-now, forever)
}
