// Package endpoint owns listening and dialing: which ports and addresses a
// process uses, and getting a connection through the handshake. It knows nothing
// of what is said afterwards.
package endpoint

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"syscall"

	"golang.org/x/sys/unix"

	"gocomm/core/internal/tasks"
	"gocomm/internal/fds"
	"gocomm/internal/handshake"
	"gocomm/internal/ticket"
	"gocomm/internal/wire"
)

// Endpoint is this process as one side of a job's connections.
type Endpoint struct {
	Credentials ticket.Credentials
	Self        handshake.Party
	Tasks       *tasks.Group
}

type socket interface {
	net.Conn
	syscall.Conn
	CloseRead() error
}

// Conn is a connection whose descriptor is recorded in package fds.
type Conn struct {
	socket
	close func()
}

func track(conn net.Conn) *Conn {
	s := conn.(socket)
	return &Conn{socket: s, close: fds.Track(s)}
}

// Close may be called more than once.
func (c *Conn) Close() error {
	c.close()
	return nil
}

// CloseWith closes the connection when ctx ends, unless stop is called first.
func (c *Conn) CloseWith(ctx context.Context) (stop func() bool) {
	return context.AfterFunc(ctx, c.close)
}

// Unix returns the connection if it is a local socket, else nil.
func (c *Conn) Unix() *net.UnixConn {
	conn, _ := c.socket.(*net.UnixConn)
	return conn
}

// Write never raises SIGPIPE, which on a thread of the host program could end it.
func (c *Conn) Write(b []byte) (int, error) {
	rest, err := c.write(wire.Frame{b}, true)
	return len(b) - rest.Size(), err
}

// TryWrite writes what fits without waiting, and returns the rest.
func (c *Conn) TryWrite(frame wire.Frame) wire.Frame {
	rest, _ := c.write(frame, false)
	return rest
}

func (c *Conn) write(frame wire.Frame, wait bool) (rest wire.Frame, err error) {
	raw, err := c.SyscallConn()
	if err != nil {
		return frame, err
	}
	waitErr := raw.Write(func(fd uintptr) bool {
		for frame.Size() > 0 && (err == nil || errors.Is(err, unix.EINTR) || errors.Is(err, unix.EAGAIN)) {
			var n int
			if n, err = unix.SendmsgBuffers(int(fd), frame[:], nil, nil, unix.MSG_NOSIGNAL); errors.Is(err, unix.EAGAIN) {
				return !wait
			}
			frame = frame.After(max(n, 0))
		}
		return true
	})
	return frame, cmp.Or(waitErr, err)
}

// Dup returns a second, non-blocking descriptor of the socket, which Go's poller
// does not watch. The caller closes it with fds.Close.
func (c *Conn) Dup() (int, error) {
	raw, err := c.SyscallConn()
	if err != nil {
		return -1, err
	}
	copied, dupErr := -1, error(nil)
	if err := raw.Control(func(fd uintptr) { copied, dupErr = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) }); err != nil {
		return -1, err
	}
	if dupErr != nil {
		return -1, fmt.Errorf("duplicating a socket: %w", dupErr)
	}
	fds.Add(copied)
	return copied, nil
}

// localName is in the abstract namespace, so it leaves no file behind.
func localName(incarnation uint64) string { return fmt.Sprintf("@gocomm-%016x", incarnation) }
