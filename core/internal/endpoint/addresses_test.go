package endpoint

import (
	"testing"

	"github.com/stretchr/testify/require"

	"gocomm/internal/settings"
	"gocomm/internal/ticket"
)

// A member's ticket has the address that it advertises, which may be any.
func TestWithoutASecretOnlyLoopbackIsBound(t *testing.T) {
	for address, want := range map[string]string{
		"127.0.0.2:9000": "127.0.0.2", "[::1]:9000": "::1", "localhost:9000": "localhost",
		"192.0.2.1:9000": "localhost", "node-a:9000": "localhost", "0.0.0.0:9000": "localhost",
	} {
		open := ticket.Ticket{Credentials: ticket.FromSecret(""), Addresses: []string{address}}
		s, err := settings.Load(settings.Given{Address: open.Encode(), Env: []string{}})
		require.NoError(t, err)
		host, err := bindHost(s)
		require.NoError(t, err)
		require.Equal(t, want, host, address)
	}
}
