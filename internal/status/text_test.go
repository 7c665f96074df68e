package status

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestPrintable(t *testing.T) {
	require.Equal(t, `naïve 'x' "y"\n\x1b[2J\xff\u202e`, Printable("naïve 'x' \"y\"\n\x1b[2J\xff\u202e"))
	require.Len(t, Printable(strings.Repeat("a", 1<<20)), maxText+len("..."))
}

func TestRanks(t *testing.T) {
	require.Equal(t, "rank 3", Ranks([]int{3}))
	require.Equal(t, "ranks 0-2, 4, 5, 9", Ranks([]int{0, 1, 2, 4, 5, 9}))
	var odd []int
	for rank := range 100 {
		odd = append(odd, 2*rank+1)
	}
	require.True(t, strings.HasSuffix(Ranks(odd), "29, 31 and 84 more"))
}
