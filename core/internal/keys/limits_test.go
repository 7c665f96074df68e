package keys

import (
	"context"
	"fmt"
	"strconv"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"gocomm/internal/status"
	"gocomm/internal/wire"
)

func TestPastTheTotalAValueIsRefusedAndRoomCanBeMade(t *testing.T) {
	s := NewStore()
	s.stored = maxStored - 10 // as if other keys held the rest
	require.NoError(t, s.Put("a", make([]byte, 6), false))
	require.NoError(t, s.Put("a", []byte("in place"), false))
	s.Commit()
	err := s.Put("a", []byte("new"), false)
	require.ErrorIs(t, err, status.Limit)
	require.ErrorContains(t, err, "4 GiB")
	_, err = s.setName(t.Context(), "name", "new", 1)
	require.ErrorIs(t, err, status.Limit)
	s.Commit()
	value, _ := s.peek("a")
	require.Equal(t, "in place", value)
	require.Empty(t, s.names)

	require.NoError(t, s.Put("a", nil, false))
	s.Commit()
	_, err = s.setName(t.Context(), "name", "ten bytes.", 1)
	require.NoError(t, err)
	s.settleName("name", true)
	require.True(t, s.deleteName("name"))
	require.Equal(t, []int{maxStored - 10, 0}, []int{s.stored, s.nameBytes})
}

func TestPastTheCountAKeyIsRefusedButCanBeReplaced(t *testing.T) {
	s := NewStore()
	s.staged = make(map[string]*item, maxKeys)
	for i, one := 0, new(item); i < maxKeys; i++ {
		s.staged[strconv.Itoa(i)] = one
	}
	require.ErrorIs(t, s.Put("another", nil, false), status.Limit)
	require.NoError(t, s.Put("0", nil, false))
}

func TestTheNamesOfAJobOfAnySizeFitAFrame(t *testing.T) {
	for size, want := range map[int]int{1: 64 << 10, 2048: 64 << 10, 1 << 16: 2 << 10} {
		s := NewStore()
		var err error
		for i := 0; err == nil; i++ {
			name := fmt.Sprintf("%04x", i)
			if _, err = s.setName(t.Context(), name, "", size); err == nil {
				s.settleName(name, true)
			}
		}
		require.ErrorIs(t, err, status.Limit)
		require.Equal(t, want, s.nameBytes)
		require.Less(t, size*wire.MustEncode(&wire.Member{Names: s.settledNames()}).Size(), wire.MaxFrame*7/8)
	}
}

func TestAnAnswerSharesItsValueWithTheStore(t *testing.T) {
	s := NewStore()
	require.NoError(t, s.Put("key", make([]byte, 1<<20), false))
	s.Commit()
	x := NewExchange(context.Background(), s, &wire.View{}, 0, nil)
	answer, err := x.Serve(context.Background(), 1, &wire.Envelope{Body: &wire.Envelope_Get{Get: &wire.Get{Key: []byte("key")}}})
	require.NoError(t, err)
	frame := wire.MustEncode(answer)
	stored, _ := s.peek("key")
	require.Less(t, len(frame[0]), 64)
	require.Same(t, unsafe.StringData(stored), &frame[1][0])
}

func FuzzRecords(f *testing.F) {
	one := record{cacheKey{3, "key"}, cached{value: "value", version: 2}, true}.appendTo(nil)
	f.Add(append(one, one...))
	f.Add(one[:len(one)-1])
	f.Fuzz(func(t *testing.T, message []byte) {
		records, count, err := readRecords(message)
		if err != nil {
			return
		}
		size := 0
		for r := range records {
			size += len(r.appendTo(nil))
			count--
		}
		require.Equal(t, []int{0, len(message)}, []int{count, size})
	})
}
