// Package fds lists the descriptors that gocomm has open. A child that is
// forked without exec would keep them open and hide its parent's death, so the
// C front library closes them there. It cannot enter Go to ask, so it reads
// this table.
package fds

import (
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"
)

// Table has bit fd%64 of word fd/64 set for each open descriptor. It covers
// Linux's default ceiling, and only its touched pages take memory.
var Table [1 << 20 / 64]atomic.Uint64

// Add records a descriptor.
func Add(fd int) {
	if fd/64 < len(Table) {
		Table[fd/64].Or(1 << (fd % 64))
	}
}

// remove forgets a descriptor. Call it before the close: afterwards the number
// may belong to the host program.
func remove(fd int) {
	if fd/64 < len(Table) {
		Table[fd/64].And(^uint64(1 << (fd % 64)))
	}
}

// Close forgets and closes a descriptor.
func Close(fd int) {
	remove(fd)
	_ = unix.Close(fd) // Linux frees it whatever close returns.
}

// Track records the descriptor of a connection, listener or file, and returns
// the function that closes it. That function may be called more than once.
func Track(c interface {
	syscall.Conn
	Close() error
},
) func() {
	raw, err := c.SyscallConn()
	if err != nil {
		return func() { _ = c.Close() }
	}
	// Control fails once c is closed, so a reused number is never touched.
	_ = raw.Control(func(fd uintptr) { Add(int(fd)) })
	return func() {
		_ = raw.Control(func(fd uintptr) { remove(int(fd)) })
		_ = c.Close()
	}
}
