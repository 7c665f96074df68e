package keys

import (
	"context"
	"errors"
	"strings"
	"sync"

	"gocomm/internal/status"
	"gocomm/internal/wire"
)

// Peers is how an Exchange reaches the ranks of its epoch.
type Peers interface {
	// Call ends with the verdict if the rank goes. It may be this rank itself.
	Call(ctx context.Context, rank int, request *wire.Envelope) (*wire.Envelope, error)
	Send(rank int, message *wire.Envelope)
	// Verdict says why a rank is gone, or is nil.
	Verdict(rank int) *status.Error
	Go(f func())
}

// Exchange is one rank's side of the keys of one epoch.
type Exchange struct {
	store *Store
	view  *wire.View
	rank  int
	peers Peers

	mu      sync.Mutex
	cache   map[cacheKey]cached
	fetches map[*fetch]struct{}
	fences
	directory
}

type cacheKey struct {
	rank int
	key  string
}

type cached struct {
	value   string
	version uint64
}

// fetch is a get under way. Its answer may be overtaken by a fence that says
// that it is stale, and must then stay out of the cache.
type fetch struct {
	cacheKey
	oldest uint64
}

// NewExchange starts with an empty cache, and with the names that the view carries over.
func NewExchange(store *Store, view *wire.View, rank int, peers Peers) *Exchange {
	x := &Exchange{store: store, view: view, rank: rank, peers: peers, cache: map[cacheKey]cached{}, fetches: map[*fetch]struct{}{}}
	x.sets, x.inboxes, x.publishers = map[uint64]*set{}, map[fenceID]*inbox{}, map[string]int{}
	for publisher, member := range view.GetMembers() {
		for _, name := range member.GetNames() {
			if x.home(string(name)) == rank {
				x.publishers[string(name)] = publisher
			}
		}
	}
	return x
}

// Cached returns a value that is here already. It allocates nothing.
func (x *Exchange) Cached(rank int, key string) (string, bool) {
	if rank == x.rank {
		return x.store.peek(key)
	}
	x.mu.Lock()
	entry, ok := x.cache[cacheKey{rank, key}]
	x.mu.Unlock()
	return entry.value, ok
}

// Fetch asks the owner, and caches the answer.
func (x *Exchange) Fetch(ctx context.Context, rank int, key string, wait bool) (string, error) {
	f := &fetch{cacheKey: cacheKey{rank, strings.Clone(key)}}
	x.mu.Lock()
	x.fetches[f] = struct{}{}
	x.mu.Unlock()
	entry, err := x.ask(ctx, rank, &wire.Get{Key: bytesOf(f.key), Wait: wait})
	x.mu.Lock()
	defer x.mu.Unlock()
	delete(x.fetches, f)
	if err == nil && entry.GetVersion() >= f.oldest {
		x.remember(f.cacheKey, entry)
	}
	return stringOf(entry.GetValue()), err
}

func (x *Exchange) ask(ctx context.Context, rank int, get *wire.Get) (*wire.Entry, error) {
	answer, err := x.peers.Call(ctx, rank, &wire.Envelope{Body: &wire.Envelope_Get{Get: get}})
	return answer.GetEntry(), err
}

// finalized reports whether a rank entered finalize before ctx ended or it went.
func (x *Exchange) finalized(ctx context.Context, rank int) bool {
	_, err := x.ask(ctx, rank, &wire.Get{Wait: true})
	return errors.Is(err, status.NotFound)
}

func (x *Exchange) remember(key cacheKey, entry *wire.Entry) {
	if key.rank != x.rank && entry.GetVersion() >= x.cache[key].version {
		x.cache[key] = cached{stringOf(entry.GetValue()), entry.GetVersion()}
	}
}

// learn applies what a fence has gathered.
func (x *Exchange) learn(entries []*wire.Entry) {
	x.mu.Lock()
	defer x.mu.Unlock()
	fetches := map[cacheKey][]*fetch{}
	for f := range x.fetches {
		fetches[f.cacheKey] = append(fetches[f.cacheKey], f)
	}
	for _, entry := range entries {
		key := cacheKey{int(entry.GetRank()), stringOf(entry.GetKey())}
		if !entry.GetOmitted() {
			x.remember(key, entry)
		} else if x.cache[key].version < entry.GetVersion() {
			delete(x.cache, key)
		}
		for _, f := range fetches[key] {
			f.oldest = max(f.oldest, entry.GetVersion())
		}
	}
}

// Forget drops the cache, once the epoch has been replaced.
func (x *Exchange) Forget() {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.cache, x.inboxes = map[cacheKey]cached{}, map[fenceID]*inbox{}
}

// Serve answers a rank's Get or Name request.
func (x *Exchange) Serve(ctx context.Context, from int, request *wire.Envelope) (*wire.Envelope, error) {
	var entry *wire.Entry
	var err error = status.Errorf(status.Unsupported, "the request is of an unknown kind")
	if get := request.GetGet(); get != nil {
		entry, err = x.store.get(ctx, get)
	} else if name := request.GetName(); name != nil {
		entry, err = x.serveName(ctx, from, name)
	}
	return &wire.Envelope{Body: &wire.Envelope_Entry{Entry: entry}}, err
}
