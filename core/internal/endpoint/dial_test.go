package endpoint

import (
	"context"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"gocomm/core/internal/tasks"
	"gocomm/internal/handshake"
	"gocomm/internal/status"
)

// A dying process resets the connections that its kernel has just accepted, and
// a socket that has been reset has no remote address.
func TestDialingAPeerThatResetsAtOnceIsAnError(t *testing.T) {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	e := &Endpoint{Tasks: tasks.New(func(err *status.Error) { t.Error(err) })}
	defer e.Tasks.Stop()
	defer func() { _ = listener.Close() }()
	e.Tasks.Go(func() {
		for conn, err := listener.AcceptTCP(); err == nil; conn, err = listener.AcceptTCP() {
			_ = conn.SetLinger(0)
			_ = conn.Close()
		}
	})
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	for i := 0; i < 1000 && !t.Failed(); i++ {
		_, err := e.Dial(ctx, []string{listener.Addr().String()}, handshake.Probe, 0)
		require.ErrorContains(t, err, listener.Addr().String())
	}
}

// The race detector fails this if a cancel can close a socket that is being handed on.
func TestACancelAtAnyMomentOfAConnectIsSafe(t *testing.T) {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	defer func() { _ = listener.Close() }()
	for delay := range 100 {
		ctx, cancel := context.WithTimeout(context.Background(), time.Duration(delay)*time.Microsecond)
		conn, err := connect(ctx, "tcp", listener.Addr().String())
		if err == nil {
			require.NoError(t, conn.Close())
		} else {
			require.Error(t, ctx.Err(), "it failed by itself: %v", err)
		}
		cancel()
	}
}
