package keys

import (
	"context"
	"math"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"gocomm/internal/status"
	"gocomm/internal/wire"
)

// The sets of ranks whose ids are not hashes. The set of all of a part's ranks has the part's id.
const (
	SetAll      = 0
	SetFinalize = 1
)

const (
	// partSize cuts a large fence message up, so that heartbeats can pass it.
	partSize     = 1 << 20
	maxCollected = 1 << 30
	// watchAfter is how long a wait lasts before it asks whether the other rank has finalized.
	watchAfter = 50 * time.Millisecond
)

// fences is the state of a rank's fences. Those over one set of ranks match in
// the order of their start.
type fences struct {
	sets    map[uint64]*set
	inboxes map[fenceID]*inbox
}

type set struct {
	entered, passed uint64
	last            chan struct{} // closed when the latest fence has ended
	// Its ranks have heard of our replacements up to version announced, and have
	// our values up to version collected. A fence carries only what is newer.
	announced, collected uint64
}

type fenceID struct{ set, number uint64 }

// inbox holds what has come for a fence, which this rank may not have entered yet.
type inbox struct {
	from    map[int]*wire.Fence
	arrived chan struct{}
}

// Fence is one barrier. It goes up a binomial tree of its ranks and comes down
// again, so nobody passes before the root has heard from all.
type Fence struct {
	Part, Set, Number uint64
	Ranks             []int // sorted; nil for all

	x        *Exchange
	collect  bool
	entries  []*wire.Entry
	version  uint64
	previous <-chan struct{}
	ended    chan struct{}
	awaited  int // under x.mu; -1 if none
}

// Begin enters a fence of a part (0: the whole) of size ranks. ranks are those of
// the epoch, sorted, and include this one. Run must follow.
func (x *Exchange) Begin(part uint64, size int, ranks []int, collect bool) *Fence {
	id := part
	for i := 0; len(ranks) < size && i < len(ranks); i++ {
		id = max(wire.Mix(id, uint64(ranks[i])), SetFinalize+1)
	}
	if id == SetAll {
		ranks = nil
	}
	x.mu.Lock()
	defer x.mu.Unlock()
	f := x.enter(id, ranks)
	collected := x.sets[id].collected
	if f.Part, f.collect = part, collect; !collect {
		collected = math.MaxUint64
	}
	f.entries, f.version = x.store.changes(x.rank, collected, x.sets[id].announced)
	for _, entry := range f.entries {
		entry.Overtakes = x.underWay > 1
	}
	return f
}

// BeginFinalize enters the barrier that ends the job.
func (x *Exchange) BeginFinalize() *Fence {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.enter(SetFinalize, nil)
}

func (x *Exchange) enter(id uint64, ranks []int) *Fence {
	s := x.sets[id]
	if s == nil {
		s = &set{}
		x.sets[id] = s
	}
	s.entered++
	x.underWay++
	f := &Fence{Set: id, Number: s.entered, Ranks: ranks, x: x, previous: s.last, ended: make(chan struct{}), awaited: -1}
	s.last = f.ended
	return f
}

// Fences says how many over a set this rank has entered, and how many passed.
func (x *Exchange) Fences(id uint64) (entered, passed uint64) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if s := x.sets[id]; s != nil {
		return s.entered, s.passed
	}
	return 0, 0
}

// Deliver takes a fence message.
func (x *Exchange) Deliver(from int, part *wire.Fence) {
	x.mu.Lock()
	defer x.mu.Unlock()
	box := x.inbox(fenceID{part.GetSet(), part.GetNumber()})
	if whole := box.from[from]; whole != nil && len(whole.GetEntries()) <= maxCollected {
		part.Entries = append(whole.Entries, part.GetEntries()...)
	} else if whole != nil {
		part.Entries = whole.GetEntries() // Its sender will have refused it.
	}
	box.from[from] = part
	select {
	case box.arrived <- struct{}{}:
	default:
	}
}

func (x *Exchange) inbox(id fenceID) *inbox {
	if x.inboxes[id] == nil {
		x.inboxes[id] = &inbox{from: map[int]*wire.Fence{}, arrived: make(chan struct{}, 1)}
	}
	return x.inboxes[id]
}

// Awaited lists the rank that the fence needs next, if any.
func (f *Fence) Awaited() []int {
	f.x.mu.Lock()
	defer f.x.mu.Unlock()
	if f.awaited < 0 {
		return nil
	}
	return []int{f.awaited}
}

// Run returns when the fence is passed. After an error the caller must tell the
// other ranks, who would wait for this one.
func (f *Fence) Run(ctx context.Context) error {
	x := f.x
	defer func() {
		x.mu.Lock()
		defer x.mu.Unlock()
		delete(x.inboxes, fenceID{f.Set, f.Number})
		x.underWay--
		close(f.ended)
	}()
	if f.previous != nil {
		select {
		case <-f.previous:
		case <-ctx.Done():
		}
	}
	if _, passed := x.Fences(f.Set); passed+1 != f.Number || ctx.Err() != nil {
		<-ctx.Done() // The one before has failed, which is about to fail this one.
		return context.Cause(ctx)
	}
	gathered, err := proto.Marshal(&wire.Entries{Entries: f.entries})
	if err == nil {
		gathered, err = f.climb(ctx, gathered)
	}
	all := &wire.Entries{}
	if err == nil {
		err = proto.Unmarshal(gathered, all)
	}
	if err != nil {
		return err
	}
	x.mu.Lock()
	defer x.mu.Unlock()
	x.learn(all.GetEntries())
	s := x.sets[f.Set]
	if s.passed, s.announced = f.Number, f.version; f.collect {
		s.collected = f.version
	}
	return nil
}

// climb takes this rank's entries up the tree, and returns everyone's.
func (f *Fence) climb(ctx context.Context, gathered []byte) ([]byte, error) {
	parent, children := f.neighbours()
	for _, child := range children {
		entries, err := f.receive(ctx, child)
		if err != nil {
			return nil, err
		}
		gathered = append(gathered, entries...)
	}
	if len(gathered) > maxCollected {
		return nil, status.Errorf(status.Limit, "it would collect more than the limit of %d MiB; put large values ON_DEMAND", maxCollected>>20)
	}
	if parent >= 0 {
		f.send(parent, gathered)
		var err error
		if gathered, err = f.receive(ctx, parent); err != nil {
			return nil, err
		}
	}
	for _, child := range slices.Backward(children) { // The last has the most below it.
		f.send(child, gathered)
	}
	return gathered, nil
}

// neighbours places this rank in the tree: the parent of position i is i without its lowest bit.
func (f *Fence) neighbours() (parent int, children []int) {
	position, size, rankAt := f.x.rank, len(f.x.view.GetMembers()), func(i int) int { return i }
	if f.Ranks != nil {
		position, _ = slices.BinarySearch(f.Ranks, f.x.rank)
		size, rankAt = len(f.Ranks), func(i int) int { return f.Ranks[i] }
	}
	for bit := 1; position&bit == 0 && position+bit < size; bit <<= 1 {
		children = append(children, rankAt(position+bit))
	}
	if position == 0 {
		return -1, children
	}
	return rankAt(position & (position - 1)), children
}

func (f *Fence) send(rank int, entries []byte) {
	for more := true; more; {
		part := entries[:min(len(entries), partSize)]
		entries = entries[len(part):]
		more = len(entries) > 0
		f.x.peers.Send(rank, &wire.Envelope{Body: &wire.Envelope_Fence{
			Fence: &wire.Fence{Set: f.Set, Number: f.Number, Collect: f.collect, More: more, Entries: part},
		}})
	}
}

func (f *Fence) receive(ctx context.Context, rank int) ([]byte, error) {
	x := f.x
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	watch := time.NewTimer(watchAfter)
	defer watch.Stop()
	for ended := false; ; {
		x.mu.Lock()
		box := x.inbox(fenceID{f.Set, f.Number})
		message := box.from[rank]
		f.awaited = rank
		x.mu.Unlock()
		if message != nil && !message.GetMore() {
			return message.GetEntries(), f.compare(rank, message)
		}
		if ended {
			return nil, context.Cause(ctx)
		}
		select {
		case <-box.arrived:
		case <-ctx.Done():
			ended = true
		case <-watch.C:
			x.peers.Go(func() {
				if f.Set != SetFinalize && x.finalizes(ctx, rank, f.Part) {
					cancel(status.Blame(status.PeerLeft, rank, "%s left: it finalized without entering this fence", x.view.Describe(rank)))
				}
			})
		}
	}
}

func (f *Fence) compare(rank int, message *wire.Fence) error {
	if message.GetCollect() == f.collect {
		return nil
	}
	with, without := f.x.rank, rank
	if !f.collect {
		with, without = without, with
	}
	return status.Blame(status.Mismatch, rank, "the ranks disagree on fence #%d: %s called it with COLLECT, but %s without",
		f.Number, f.x.view.Describe(with), f.x.view.Describe(without))
}
