package engine

import (
	"testing"

	"github.com/stretchr/testify/require"

	"gocomm/core/internal/schedule"
	"gocomm/internal/data"
)

func TestAVoteChangesTheSegmentsOnlyIfItFindsDeviceMemory(t *testing.T) {
	const size = 16 << 20
	plain, buffer := schedule.NewLayout([]uint64{1, 1}, false), make([]byte, size)
	op := &Op{use: use{group: &Group{size: 2, layout: plain.WithDevices()}}}
	// The same Op serves each call, as it does in a loop.
	for _, c := range []struct {
		ours    *deviceUse
		theirs  byte
		segment int
	}{{nil, 0, 128 << 10}, {nil, 1, 4 << 20}, {nil, 0, 128 << 10}, {&deviceUse{}, 0, 4 << 20}} {
		op.input, op.output, op.device = buffer, buffer, c.ours
		require.NoError(t, op.prepare(&Call{
			Kind: Collective, Collective: data.Allreduce, Type: data.Int8, Op: data.Sum, Count: size, Input: buffer, Output: buffer,
		}))
		op.beginVote()
		op.kernel(address(op.output), address(op.input), address([]byte{c.theirs}), 1)
		op.endVote()
		require.Equal(t, c.segment, op.plan.Steps[0].Size)
		require.True(t, len(op.input) == size && len(op.output) == size && op.device == c.ours)
	}
}
