package ticket

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestFormatOneKeepsOpening(t *testing.T) {
	want := Ticket{Credentials{Job: [16]byte{1, 2}, Key: [32]byte{3, 4}}, []string{"127.0.0.1:9000", "[::1]:9001"}}
	const stored = "gocomm1-AQIAAAAAAAAAAAAAAAAAAAMEAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAMTI3LjAuMC4xOjkwMDAsWzo6MV06OTAwMa34U1w"
	require.Equal(t, stored, want.Encode())
	got, err := Parse(stored[:30] + "\r\n  " + stored[30:])
	require.NoError(t, err)
	require.Equal(t, want, got)
}

func TestEveryCutOrChangeIsNoticed(t *testing.T) {
	for _, credentials := range []Credentials{NewCredentials(), FromSecret("")} {
		want := Ticket{credentials, []string{"node-a:9000"}}
		text := want.Encode()
		require.True(t, Resembles(text))
		for i := range len(text) {
			_, err := Parse(text[:i])
			require.Error(t, err)
			// The last character has bits that carry nothing.
			if got, err := Parse(text[:i] + string(text[i]^1) + text[i+1:]); err == nil {
				require.Equal(t, want, got)
			}
		}
	}
	require.False(t, Resembles("gocomm1-head:9000"))
}
