package membership

// smallView is the size up to which everyone watches everyone, and the tree is flat.
const smallView = 6

// tree is the binomial tree over a view, repaired around the ranks that are out.
// A rank's parent is its nearest ancestor that is in, or else the root, which is
// the lowest rank that is in. So a parent is always lower than its child, even
// between members that disagree on who is out.
type tree struct {
	size int
	out  rankSet
}

func (t tree) root() int { return t.out.firstAbsent() }

// parent returns -1 for the root.
func (t tree) parent(rank int) int {
	if rank == t.root() {
		return -1
	}
	for rank > 0 && t.size > smallView {
		if rank &= rank - 1; !t.out.has(rank) {
			return rank
		}
	}
	return t.root()
}

// end bounds the contiguous ranks that lie under rank in the unrepaired tree.
func (t tree) end(rank int) int {
	if t.size <= smallView {
		return rank + 1
	}
	return min(t.size, rank+rank&-rank)
}

func (t tree) limit(rank int) int {
	if rank == t.root() {
		return t.size
	}
	return t.end(rank)
}

// subtree is rank and all that are in and under it.
func (t tree) subtree(rank int) rankSet { return span(rank, t.limit(rank)).without(t.out) }

func (t tree) children(rank int) []int {
	var children []int
	for next, limit := rank+1, t.limit(rank); next < limit; {
		if t.out.has(next) {
			next++
			continue
		}
		children = append(children, next)
		next = t.end(next)
	}
	return children
}

// edges adds a rank's parent and children to a list.
func (t tree) edges(rank int, list []int) []int {
	if t.out.has(rank) {
		return list
	}
	if parent := t.parent(rank); parent >= 0 {
		list = append(list, parent)
	}
	return append(list, t.children(rank)...)
}

// along returns the next rank round the ring that is not gone; step is 1 or -1.
// That is the starting rank if there is no other.
func along(size int, gone rankSet, rank, step int) int {
	for range size {
		if rank = (rank + step + size) % size; !gone.has(rank) {
			break
		}
	}
	return rank
}

// neighbours lists whom a rank watches and floods to, perhaps some twice. The
// ring alone keeps the living connected and watched. The trees of agree and of
// reform make floods quick, and are watched since decisions wait on them. The
// relation is symmetric, and gives a rank 3 neighbours on average.
func neighbours(size int, gone, leavers rankSet, rank int) []int {
	if size <= smallView {
		return span(0, size).without(gone.with(rank)).list()
	}
	list := tree{size, gone}.edges(rank, nil)
	if len(leavers) > 0 {
		list = tree{size, gone.union(leavers)}.edges(rank, list)
	}
	if next := along(size, gone, rank, 1); next != rank {
		list = append(list, next, along(size, gone, rank, -1))
	}
	return list
}

// repair brings the watches in line with what is known of the others.
func (m *Machine) repair() {
	m.rewire = false
	wanted := map[*watch]bool{}
	for _, rank := range neighbours(m.size(), m.gone, m.leavers, m.rank) {
		if m.finished.has(rank) {
			continue
		}
		w := m.watch(m.view.Members[rank], rank)
		wanted[w] = true
		if !w.neighbour {
			w.neighbour, w.synced = true, false
		}
	}
	for _, w := range m.watches.list {
		w.neighbour = wanted[w]
	}
	m.watchApplicants()
	m.prune()
}

// sweep looks past a successor that has gone quiet, at ever more ranks, until
// one answers. Otherwise a vanished host with k ranks would take k timeouts to clear.
func (m *Machine) sweep() {
	const growth = 3
	quiet, starting := 0, 0
	rank := along(m.size(), m.gone, m.rank, 1)
	for ; rank != m.rank; rank = along(m.size(), m.gone, rank, 1) {
		w := m.watches.find(m.view.Members[rank].Incarnation)
		if w == nil {
			starting = growth * quiet
		}
		if w == nil || !m.quiet(w) {
			break
		}
		quiet++
	}
	for ; starting > 0 && rank != m.rank; rank = along(m.size(), m.gone, rank, 1) {
		starting--
		if !m.finished.has(rank) {
			m.watch(m.view.Members[rank], rank).swept = true
		}
	}
	if quiet == 0 {
		for _, w := range m.watches.list {
			w.swept = w.swept && w.asked != 0
		}
		m.prune()
	}
}

func (m *Machine) quiet(w *watch) bool {
	if !w.heard && (w.refusedAt != 0 || m.exits[w.peer.Incarnation] != nil) {
		return true
	}
	patience := m.interval()
	if w.swept {
		patience = m.beat()
	}
	return w.asked != 0 && m.awake-w.asked >= patience
}
