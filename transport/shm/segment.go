package shm

import (
	"errors"
	"fmt"
	"net"
	"unsafe"

	"golang.org/x/sys/unix"

	"gocomm/internal/fds"
	"gocomm/internal/link"
)

const (
	segmentSize = int(unsafe.Sizeof([2]ring{}))
	// With these seals neither side can cut the segment short under the other,
	// which would crash it.
	seals = unix.F_SEAL_SHRINK | unix.F_SEAL_GROW | unix.F_SEAL_SEAL
)

// Check reports why this process cannot make segments, if it cannot.
func Check() error {
	fd, err := create()
	if err == nil {
		_ = unix.Close(fd)
	}
	return err
}

func create() (int, error) {
	fd, err := unix.MemfdCreate("gocomm", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return -1, fmt.Errorf("memfd_create: %w", err)
	}
	if err = unix.Ftruncate(fd, int64(segmentSize)); err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals)
	}
	if err != nil {
		_ = unix.Close(fd)
		return -1, fmt.Errorf("preparing a memfd: %w", err)
	}
	return fd, nil
}

// Offer makes a segment and sends it over an authenticated socket. The link owns
// socket, a second descriptor of over, which is closed on failure too.
func Offer(over *net.UnixConn, socket int) (link.Link, error) {
	fd, err := create()
	if err == nil {
		defer func() { _ = unix.Close(fd) }()
		_, _, err = over.WriteMsgUnix([]byte{0}, unix.UnixRights(fd), nil)
	}
	return attach(fd, socket, 0, err)
}

// Accept is the other side of Offer.
func Accept(over *net.UnixConn, socket int) (link.Link, error) {
	fd, err := receive(over)
	if err == nil {
		defer func() { _ = unix.Close(fd) }()
		err = verify(fd)
	}
	return attach(fd, socket, 1, err)
}

func receive(over *net.UnixConn) (int, error) {
	control := make([]byte, unix.CmsgLen(4)) // room for one descriptor, and no more
	_, n, flags, _, err := over.ReadMsgUnix(make([]byte, 1), control)
	if err != nil {
		return -1, err
	}
	if messages, _ := unix.ParseSocketControlMessage(control[:n]); len(messages) == 1 {
		if rights, _ := unix.ParseUnixRights(&messages[0]); len(rights) == 1 {
			return rights[0], nil
		}
	}
	if flags&unix.MSG_CTRUNC != 0 {
		return -1, fmt.Errorf("receiving a segment: %w", unix.EMFILE)
	}
	return -1, errors.New("the peer sent no segment")
}

func verify(fd int) error {
	var stat unix.Stat_t
	sealed, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	if err != nil || sealed&seals != seals || unix.Fstat(fd, &stat) != nil || stat.Size != int64(segmentSize) {
		return errors.New("the peer's segment is not sealed at the right size")
	}
	return nil
}

// attach maps the segment, unless an earlier step has failed with err.
func attach(fd, socket, side int, err error) (link.Link, error) {
	var memory []byte
	if err == nil {
		memory, err = unix.Mmap(fd, 0, segmentSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	}
	if err != nil {
		fds.Close(socket)
		return nil, err
	}
	_ = unix.Madvise(memory, unix.MADV_DONTFORK) // A forked child must not keep it alive.
	rings := (*[2]ring)(unsafe.Pointer(&memory[0]))
	return &conn{memory: memory, in: &rings[side], out: &rings[1-side], socket: socket}, nil
}
