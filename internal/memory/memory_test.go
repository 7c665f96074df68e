package memory

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestStreamCopiesExactlyAtEveryAlignment(t *testing.T) {
	src := make([]byte, 300)
	for i := range src {
		src[i] = byte(1 + i%255)
	}
	for offset := range 65 {
		for size := range 260 {
			got, want := make([]byte, 400), make([]byte, 400)
			Stream(got[offset:], src[offset%7:][:size])
			copy(want[offset:], src[offset%7:][:size])
			require.True(t, bytes.Equal(want, got), "%d bytes at %d", size, offset)
		}
	}
}
