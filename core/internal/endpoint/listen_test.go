package endpoint

import (
	"context"
	"io"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"gocomm/core/internal/tasks"
	"gocomm/internal/handshake"
	"gocomm/internal/settings"
	"gocomm/internal/status"
)

// timedSocket records its deadlines, and has each come sooner by skipped.
type timedSocket struct {
	socket
	skipped   time.Duration
	deadlines []time.Time
}

func (s *timedSocket) SetDeadline(deadline time.Time) error {
	s.deadlines = append(s.deadlines, deadline)
	if !deadline.IsZero() {
		deadline = deadline.Add(-s.skipped)
	}
	return s.socket.SetDeadline(deadline)
}

// greetOne has a listener greet one connection, whose other end is dial's. It
// returns the deadlines that were set, and whether the connection was handed on.
func greetOne(t *testing.T, tls string, skipped time.Duration, dial func(e *Endpoint, address string)) (deadlines []time.Time, handled bool) {
	t.Helper()
	s, err := settings.Load(settings.Given{Interface: "lo", TLS: tls, Env: []string{}})
	require.NoError(t, err)
	e := New(s, NewMember(0), tasks.New(func(err *status.Error) { t.Error(err) }))
	defer e.Tasks.Stop()
	l, err := e.Listen(s)
	require.NoError(t, err)
	defer l.Close()

	timed, greeted := &timedSocket{skipped: skipped}, make(chan struct{})
	e.Tasks.Go(func() {
		defer close(greeted)
		accepted, err := l.sockets[0].Accept()
		if err != nil {
			return
		}
		conn := track(accepted)
		timed.socket, conn.socket = conn.socket, timed
		l.greet(conn, l.admit(conn), func(conn *Conn, _ handshake.Party, _ handshake.Purpose) {
			handled = true
			conn.close()
		})
	})
	dial(e, l.Addresses[0])
	<-greeted
	require.Zero(t, l.strangers.Len())
	return timed.deadlines, handled
}

func TestASilentStrangerIsDroppedAfterThirtySeconds(t *testing.T) {
	const limit = 30 * time.Second // as docs/settings.md has it
	for _, tls := range []string{"off", "on"} {
		before := time.Now()
		deadlines, handled := greetOne(t, tls, limit, func(_ *Endpoint, address string) {
			conn, err := net.Dial("tcp", address)
			require.NoError(t, err)
			defer func() { _ = conn.Close() }()
			require.NoError(t, conn.SetDeadline(time.Now().Add(time.Minute)))
			answer, err := io.ReadAll(conn)
			require.NoError(t, err)
			require.Empty(t, answer)
		})
		require.False(t, handled)
		require.Len(t, deadlines, 1)
		require.WithinRange(t, deadlines[0].Add(-limit), before, time.Now())
	}
}

func TestPassingTheHandshakeLiftsItsDeadline(t *testing.T) {
	for _, tls := range []string{"off", "on"} {
		deadlines, handled := greetOne(t, tls, 0, func(e *Endpoint, address string) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			conn, err := e.Dial(ctx, []string{address}, handshake.Probe, 0)
			require.NoError(t, err)
			conn.close()
		})
		require.True(t, handled)
		require.Len(t, deadlines, 2)
		require.Zero(t, deadlines[1])
	}
}
