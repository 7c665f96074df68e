package engine

import (
	"fmt"
	"math"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"gocomm/internal/fds"
)

// poller lets a thread sleep until a link needs it. The driver sleeps in the
// epoll set. The helper sleeps on it, which takes no event away from a driver.
type poller struct {
	epoll, driverBell, helperBell int

	ready, woken [64]unix.EpollEvent
	helperFds    [2]unix.PollFd
	helperNap    unix.Timespec
}

// bellRank marks the driver's bell among the events of links, which carry their rank.
const bellRank = -1

func (p *poller) open() (err error) {
	p.epoll, p.driverBell, p.helperBell = -1, -1, -1
	for _, fd := range []*int{&p.epoll, &p.driverBell, &p.helperBell} {
		if fd == &p.epoll {
			*fd, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC)
		} else {
			*fd, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
		}
		if err != nil {
			break
		}
		fds.Add(*fd)
	}
	if err == nil {
		err = unix.EpollCtl(p.epoll, unix.EPOLL_CTL_ADD, p.driverBell, &unix.EpollEvent{Events: unix.EPOLLIN, Fd: bellRank})
	}
	if err != nil {
		p.close()
		return fmt.Errorf("setting up the data plane: %w", err)
	}
	return nil
}

func (p *poller) close() {
	for _, fd := range []*int{&p.epoll, &p.driverBell, &p.helperBell} {
		if *fd >= 0 {
			fds.Close(*fd)
		}
		*fd = -1
	}
}

// watch sets what a peer's link is watched for. With no events it leaves the set,
// where a hang-up would be reported without end.
func (p *poller) watch(peer *peer, events uint32) error {
	action := unix.EPOLL_CTL_MOD
	switch {
	case events == peer.events:
		return nil
	case peer.events == 0:
		action = unix.EPOLL_CTL_ADD
	case events == 0:
		action = unix.EPOLL_CTL_DEL
	}
	peer.events = events
	return unix.EpollCtl(p.epoll, action, peer.link.Fd(), &unix.EpollEvent{Events: events, Fd: int32(peer.rank)})
}

// events returns what is ready now.
func (p *poller) events() []unix.EpollEvent {
	n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(p.epoll), uintptr(unsafe.Pointer(&p.ready)), uintptr(len(p.ready)), 0, 0, 0)
	if errno != 0 {
		return nil
	}
	return p.ready[:n]
}

// sleepDriver may return early, as any sleep here may. It runs without the lock.
func (p *poller) sleepDriver(limit time.Duration) {
	milliseconds := min((max(limit, 0)+time.Millisecond-1)/time.Millisecond, math.MaxInt32)
	_, _ = unix.EpollWait(p.epoll, p.woken[:1], int(milliseconds))
}

// sleepHelper waits for the helper's bell and, if links is set, for the links.
func (p *poller) sleepHelper(links bool, limit time.Duration) {
	p.helperFds = [2]unix.PollFd{{Fd: int32(p.helperBell), Events: unix.POLLIN}, {Fd: -1, Events: unix.POLLIN}}
	if links {
		p.helperFds[1].Fd = int32(p.epoll)
	}
	p.helperNap = unix.NsecToTimespec(int64(max(limit, 0)))
	if _, _ = unix.Ppoll(p.helperFds[:], &p.helperNap, nil); p.helperFds[0].Revents != 0 {
		bell(unix.SYS_READ, p.helperBell)
	}
}

func (p *poller) kickDriver()  { bell(unix.SYS_WRITE, p.driverBell) }
func (p *poller) kickHelper()  { bell(unix.SYS_WRITE, p.helperBell) }
func (p *poller) quietDriver() { bell(unix.SYS_READ, p.driverBell) }

// bell rings or clears an eventfd.
func bell(call uintptr, fd int) {
	count := uint64(1)
	_, _, _ = unix.RawSyscall(call, uintptr(fd), uintptr(unsafe.Pointer(&count)), unsafe.Sizeof(count))
}

// yield offers the core to another thread.
func yield() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }
