package mesh

import (
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"gocomm/core/internal/endpoint"
	"gocomm/core/internal/tasks"
	"gocomm/internal/handshake"
	"gocomm/internal/settings"
	"gocomm/internal/status"
	"gocomm/internal/wire"
)

// slowToHear takes its first Down only when it is let.
type slowToHear struct {
	server
	entered, let chan struct{}
	heard        chan string
}

func (s *slowToHear) Message(uint64, *wire.Envelope) { s.heard <- "message" }

func (s *slowToHear) Down(Down) {
	s.entered <- struct{}{}
	<-s.let
	s.heard <- "down"
}

func TestTheEndOfAConnectionIsReportedBeforeTheNextIsRead(t *testing.T) {
	s, err := settings.Load(settings.Given{Interface: "lo", Env: []string{}})
	require.NoError(t, err)
	group := tasks.New(func(err *status.Error) { t.Error(err) })
	defer group.Stop()
	handler := &slowToHear{entered: make(chan struct{}, 2), let: make(chan struct{}), heard: make(chan string, 3)}
	let := sync.OnceFunc(func() { close(handler.let) })
	defer let()
	e, raw := endpoint.New(s, endpoint.NewMember(0), group), endpoint.NewMember(1)
	listener, err := e.Listen(s)
	require.NoError(t, err)
	defer listener.Close()
	m := New(e, handler)
	defer m.Close(nil)
	listener.Serve(func(conn *endpoint.Conn, from handshake.Party, _ handshake.Purpose) { m.Accept(conn, from) })
	open := func() *endpoint.Conn {
		conn, err := endpoint.New(s, raw, group).Dial(t.Context(), listener.Addresses, handshake.Control, 0)
		require.NoError(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		require.NoError(t, conn.SetDeadline(time.Now().Add(patience)))
		require.NoError(t, wire.Write(conn, &wire.Envelope{}))
		return conn
	}

	require.NoError(t, open().Close())
	<-handler.entered
	second := open()
	require.NoError(t, wire.Write(second, notice(0, 1)))
	next, _ := m.peer(raw.GetIncarnation(), true)
	next.send(notice(0, 1))
	require.NoError(t, wire.Read(second, &wire.Envelope{}), "it has not been taken up")
	let()
	require.Equal(t, []string{"down", "message"}, []string{<-handler.heard, <-handler.heard})
}

// It would be closed with the peer, and a farewell on it would never be read.
func TestAPeerThatIsAboutToBeReportedDownTakesNoConnection(t *testing.T) {
	m, _, conn, _ := withRawPeer(t, "off")

	read := newPeer(m, 1)
	require.True(t, read.add(conn))
	require.False(t, read.giveUp(), "the other side's dial worked")
	require.True(t, read.retire())
	require.False(t, read.add(conn))

	unreached := newPeer(m, 2)
	require.True(t, unreached.giveUp())
	require.False(t, unreached.add(conn))
}
