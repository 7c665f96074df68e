package core_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"gocomm/core"
)

// split returns each rank's part.
func (j job) split(t *testing.T, colors ...int) job {
	t.Helper()
	parts := make(job, len(j))
	j.all(t, func(c *core.Comm) error {
		result, err := c.Do(ctx, core.Split(colors[c.Rank()], 0))
		parts[c.Rank()] = result.Part
		return err
	})
	return parts
}

func TestSplit(t *testing.T) {
	j := startJob(t, 5)
	parts := make(job, 5)
	j.all(t, func(c *core.Comm) error {
		result, err := c.Do(ctx, core.Split([]int{0, 1, 0, 1, -1}[c.Rank()], -c.Rank()))
		parts[c.Rank()] = result.Part
		return err
	})
	require.Nil(t, parts[4])
	even, odd := job{parts[2], parts[0]}, job{parts[3], parts[1]}
	for _, part := range []job{even, odd} {
		require.Equal(t, []int{0, 1, 2}, []int{part[0].Rank(), part[1].Rank(), part[0].Size()})
		part.requireWorks(t)
	}

	require.NoError(t, do(j[2], core.Send([]byte("whole"), 0, 0)))
	require.NoError(t, do(even[0], core.Send([]byte("part"), 1, 0)))
	got, err := even[1].Do(ctx, core.Recv(make([]byte, 8), core.AnySource, 0))
	require.NoError(t, err)
	require.Equal(t, core.Result{Source: 0, Size: 4}, got)

	require.NoError(t, j[2].Put("k", []byte("of rank 2"), 0))
	require.NoError(t, j[2].Commit())
	even.do(t, core.Fence(nil, core.Collect))
	value, err := even[1].Get(ctx, 0, "k", core.Cached)
	require.NoError(t, err)
	require.Equal(t, "of rank 2", value)

	_, err = even[0].Reform(ctx, 1, 0)
	requireError(t, err, core.ErrInvalidArgument, -1, "split part")

	// One part's end breaks that part alone.
	require.NoError(t, odd[0].Finalize(ctx))
	requireError(t, do(odd[1], core.Barrier()), core.ErrPeerLeft, 0, "rank 3 (", "finalized")
	even.requireWorks(t)
	j.requireWorks(t)

	// A loss spares the parts that lack the rank, and an abort spares none.
	require.NoError(t, j[4].Leave("done"))
	requireError(t, do(j[0], core.Barrier()), core.ErrPeerLeft, 4)
	even.requireWorks(t)
	pending := start(t, even[0], core.Barrier())
	require.NoError(t, j[1].Abort("enough"))
	requireError(t, wait(pending), core.ErrPeerLeft, -1, "done")
}

func TestAPartsFencesAreItsOwn(t *testing.T) {
	j := startJob(t, 2)
	twin := j.split(t, 0, 0)
	for _, request := range []core.Request{
		start(t, j[0], core.Fence(nil, core.Collect)), start(t, twin[0], core.Fence(nil, 0)),
		start(t, twin[1], core.Fence(nil, 0)), start(t, j[1], core.Fence(nil, core.Collect)),
	} {
		require.NoError(t, wait(request))
	}
}

func TestWhatEndsAPartEndsItsFencesAndGetsAndNoOthers(t *testing.T) {
	j := startJob(t, 8)
	parts := j.split(t, 0, 0, 1, 1, 2, 2, 3, 3)

	fence, get := start(t, parts[0], core.Fence(nil, 0)), pendingGet(t, parts[0], 1, "never")
	require.NoError(t, parts[1].Abort("this part only"))
	requireError(t, wait(fence), core.ErrAborted, 1, "this part only")
	_, err := get()
	requireError(t, err, core.ErrAborted, 1, "this part only")

	require.NoError(t, parts[3].Finalize(ctx))
	requireError(t, do(parts[2], core.Fence(nil, 0)), core.ErrPeerLeft, 1, "rank 3 (", "finalized")

	err = do(parts[4], core.Fence(nil, 0).Within(brief))
	requireError(t, err, core.ErrTimeout, 1, "rank 5 (")
	requireError(t, do(parts[5], core.Barrier()), core.ErrAborted, anyRank, "fence #1")

	parts[6:].do(t, core.Fence(nil, 0))
	j.do(t, core.Fence(nil, 0))
	j.requireWorks(t)
}

func TestAPartFinishesWhatALeaverHadDoneItsShareOf(t *testing.T) {
	for name, depart := range map[string]func(*core.Comm) error{
		"leave": func(c *core.Comm) error { return c.Leave("done") }, "finalize": func(c *core.Comm) error { return c.Finalize(ctx) },
	} {
		t.Run(name, func(t *testing.T) {
			j := startJob(t, 3)
			parts := j.split(t, 0, 0, 1)
			require.NoError(t, j[2].Leave("unrelated"))
			require.NoError(t, do(parts[0], core.Broadcast([]byte{7}, 1, core.Uint8, 0)))
			require.NoError(t, depart(j[0]))
			requireError(t, do(j[1], core.Recv(nil, 0, 0)), core.ErrPeerLeft, 0)
			got := []byte{0}
			require.NoError(t, do(parts[1], core.Broadcast(got, 1, core.Uint8, 0)))
			require.Equal(t, []byte{7}, got)
			requireError(t, do(parts[1], core.Barrier()), core.ErrPeerLeft, 0)
		})
	}
}

// The part is that of collective #1 and color 2, and the fence is over ranks 1 and 2.
func TestAPartIsNotTakenForAListOfRanks(t *testing.T) {
	j := startJob(t, 4)
	parts := j.split(t, 0, 0, 2, 2)
	parts[2:].do(t, core.Fence(nil, 0))
	j[1:3].do(t, core.Fence([]int{1, 2}, 0))
	require.NoError(t, parts[3].Abort("this part only"))
	requireError(t, do(parts[2], core.Barrier()), core.ErrAborted, 1)
	j[1:3].do(t, core.Fence([]int{1, 2}, 0))
}
