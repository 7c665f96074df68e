package ticket

import (
	"encoding/hex"
	"fmt"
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

func TestNoVerbShowsTheKey(t *testing.T) {
	one, other := Ticket{Credentials: NewCredentials()}, Ticket{Credentials: NewCredentials()}
	for _, verb := range []string{"%v", "%+v", "%#v", "%s", "%q", "%x", "%d"} {
		require.Equal(t, fmt.Sprintf(verb, one), fmt.Sprintf(verb, other))
	}
}

func TestASecretKeepsItsKey(t *testing.T) {
	// From Python: hashlib.pbkdf2_hmac("sha256", sha256(b"secret").digest(), b"gocomm secret\0key", 65536)
	key := FromSecret("secret").Key
	require.Equal(t, "187c4b1e785fd8e27c057cb9e591a17ec527a25867dad7dd58e5fa954d6e589b", hex.EncodeToString(key[:]))
}

func TestAHostNameIsNotTakenForATicket(t *testing.T) {
	const longest = "gocomm1-worker-0123456789012345678901234567890123456789abcdefgh.example:9000"
	require.Equal(t, longest, Hide(longest))
}
