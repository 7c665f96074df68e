package ucx

// #include <stdlib.h>
// #include "shim.h"
import "C"

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"gocomm/internal/cuda"
	"gocomm/internal/fds"
	"gocomm/internal/link"
	"gocomm/internal/settings"
	"gocomm/internal/status"
)

// Worker carries links, or lanes. Making one of those does not touch the worker,
// and so may happen on any thread. All else, their use included, must be serialized.
type Worker struct {
	c       C.struct_shim_worker
	context *context
	private bool // it has one peer
	address []byte
	epoll   int // UCX's events, and the lifelines of links

	channels []*channel
	armed    bool
	events   int // that progress has seen
	refusals int // to be armed, since anything last happened
	closed   bool
}

// thisProcess is unlike a pid, which a process in another container may have too.
var thisProcess = sync.OnceValue(rand.Text)

var errClosed = errors.New("its UCX worker has been closed")

// NewWorker starts a worker. One for a peer on this host serves that peer alone:
// its queue in shared memory stops for good if a writer dies in the middle.
func NewWorker(s *settings.Settings, reach link.Reach, device uintptr) (*Worker, error) {
	context, err := open(s, reach)
	if err != nil {
		return nil, err
	}
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, err
	}
	fds.Add(epoll)
	w := &Worker{context: context, private: reach.Local, epoll: epoll}
	w.use(device)
	if code := C.shim_worker_open(&w.c, context.handle, C.int(epoll)); code != C.SHIM_OK {
		fds.Close(epoll)
		return nil, fmt.Errorf("starting a worker: %w; UCX_LOG_LEVEL=info makes it say why", failure(code))
	}
	w.address = fmt.Appendf(nil, "%s %t %s %s", version(), context.devices, thisProcess(), C.GoBytes(w.c.address, C.int(w.c.address_size)))
	return w, nil
}

// use has UCX called in a CUDA context from now on, unless that is 0.
func (w *Worker) use(device uintptr) {
	if device != 0 && C.uintptr_t(device) != w.c.cuda {
		push, pop := cuda.Switches()
		w.c.cuda, w.c.push, w.c.pop = C.uintptr_t(device), C.uintptr_t(push), C.uintptr_t(pop)
	}
}

// Address is what a peer needs to reach the worker. It asks for no secret, so it
// may go only to members.
func (w *Worker) Address() []byte { return w.address }

// channel is an endpoint, and what UCX has been lent for it. It connects on first use.
type channel struct {
	*Worker
	self, peer uint64 // tag bits
	remote     []byte
	endpoint   *C.struct_shim_endpoint
	fd         int // its own descriptor of the worker's epoll set
	pending    map[C.uintptr_t]struct{}
	memory     []byte
	exposed    bool // the peer has been told of frames in memory, and has not taken them
	err        error
}

// A tag has the sender's rank above the number of a message.
const numberBits = 48

// newChannel also reports whether it suits device memory.
func (w *Worker) newChannel(self, peer int, address []byte) (c channel, devices bool, err error) {
	parts := bytes.SplitN(address, []byte(" "), 4)
	if len(parts) != 4 || len(parts[3]) == 0 {
		return c, false, errors.New("malformed UCX address")
	}
	if theirs := string(parts[0]); theirs != version() {
		return c, false, status.Errorf(status.Unsupported, "rank %d has UCX %s and rank %d has UCX %s, which cannot reach each other; install one version everywhere",
			self, version(), peer, status.Printable(theirs))
	}
	c = channel{Worker: w, self: uint64(self) << numberBits, peer: uint64(peer) << numberBits, remote: parts[3], fd: -1}
	lacksIPC := w.context.local && string(parts[2]) == thisProcess() // See mostEvents.
	return c, w.context.devices && string(parts[1]) == "true" && !lacksIPC, nil
}

func (c *channel) fail(err error) {
	if c.err == nil {
		c.err = err
	}
}

// connect reports whether the channel has an endpoint, even one that has failed.
func (c *channel) connect() bool {
	switch {
	case c.closed:
		c.fail(errClosed)
		return false
	case c.endpoint != nil || c.err != nil:
		return c.endpoint != nil
	}
	fd, err := unix.FcntlInt(uintptr(c.epoll), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		c.fail(err)
		return false
	}
	fds.Add(fd)
	c.fd, c.pending, c.channels, c.armed = fd, map[C.uintptr_t]struct{}{}, append(c.channels, c), false
	c.endpoint = (*C.struct_shim_endpoint)(C.malloc(C.sizeof_struct_shim_endpoint)) // UCX keeps its address.
	*c.endpoint = C.struct_shim_endpoint{}
	c.check(C.shim_connect(&c.c, unsafe.Pointer(&c.remote[0]), c.endpoint))
	return true
}

func (c *channel) check(code C.int) (ok bool) {
	if code < C.SHIM_OK {
		c.fail(failure(code))
	}
	return code == C.SHIM_OK
}

// usable reports whether something new may be sent.
func (c *channel) usable() bool { return c.connect() && c.check(c.endpoint.status) && c.err == nil }

func address(buffer []byte) C.uintptr_t {
	return C.uintptr_t(uintptr(unsafe.Pointer(unsafe.SliceData(buffer))))
}

func (c *channel) send(buffer []byte, number uint64, sync C.int) C.struct_shim_request {
	return c.track(C.shim_send(&c.c, c.endpoint, address(buffer), C.size_t(len(buffer)), C.uint64_t(c.self|number), sync))
}

func (c *channel) recv(buffer []byte, number uint64) C.struct_shim_request {
	return c.track(C.shim_recv(&c.c, address(buffer), C.size_t(len(buffer)), C.uint64_t(c.peer|number)))
}

func (c *channel) track(request C.struct_shim_request) C.struct_shim_request {
	if c.armed = false; request.handle != 0 {
		c.pending[request.handle] = struct{}{}
	}
	return request
}

// done reports whether a request has succeeded. One that has failed fails the channel.
func (c *channel) done(request *C.struct_shim_request) bool {
	if request.status == C.SHIM_PENDING && !c.closed {
		if request.status = C.shim_test(request.handle); request.status != C.SHIM_PENDING {
			delete(c.pending, request.handle)
		}
	}
	return c.check(request.status)
}

func (w *Worker) progress() (moved bool) {
	if w.closed {
		return false
	}
	events := int(C.shim_progress(&w.c))
	if events > 0 {
		w.events, w.armed, w.refusals = w.events+events, false, 0
	}
	return events > 0
}

// maxRefusals is how often arming may fail before a sleep on a timer stands in.
// UCX refuses for as long as a stopped peer's queue is full.
const maxRefusals = 32

// arm returns what link.Link's Arm does. The caller then looks at its own requests.
func (w *Worker) arm() (events uint32, ready bool) {
	switch {
	case w.closed:
		return 0, false
	case w.progress():
		return unix.EPOLLIN, true
	case w.armed || C.shim_arm(&w.c) != 0:
		w.armed, w.refusals = true, 0
		return unix.EPOLLIN, false
	case w.refusals < maxRefusals:
		w.refusals++
		return unix.EPOLLIN, true
	}
	return link.Poll, false
}

func (c *channel) Fd() int { return c.fd }

func (c *channel) Wake() { c.armed = false }

// disconnect ends what UCX can end. Receives that have begun may go on.
func (c *channel) disconnect() {
	if c.endpoint == nil || c.closed {
		return
	}
	for request := range c.pending {
		C.shim_cancel(&c.c, request)
	}
	if c.endpoint.handle != 0 {
		c.track(C.shim_disconnect(&c.c, c.endpoint))
	}
}

// release gives up the channel's descriptor, which its user no longer watches.
func (c *channel) release() {
	if c.fd >= 0 {
		fds.Close(c.fd)
	}
	c.fd = -1
	c.fail(errClosed)
}

// settleFor bounds the wait for aborted requests, some of which never end.
const settleFor = 2 * time.Millisecond

// Close destroys the worker, with its sockets and queues, so that nothing more is
// written through it. Its links and lanes fail.
func (w *Worker) Close() {
	if w.closed {
		return
	}
	for _, c := range w.channels {
		c.disconnect()
	}
	for deadline := time.Now().Add(settleFor); w.reap() > 0 && time.Now().Before(deadline); {
		w.progress()
	}
	for _, c := range w.channels {
		for request := range c.pending {
			C.shim_forget(request)
		}
	}
	C.shim_worker_close(&w.c)
	fds.Close(w.epoll)
	for _, c := range w.channels {
		C.free(unsafe.Pointer(c.endpoint))
		c.fail(errClosed)
		unmap(c.memory, c.exposed || len(c.pending) > 0)
		c.endpoint, c.memory, c.pending = nil, nil, nil
	}
	w.closed, w.channels = true, nil
}

// reap frees the requests that have ended, and counts the others.
func (w *Worker) reap() (left int) {
	for _, c := range w.channels {
		for request := range c.pending {
			if C.shim_test(request) != C.SHIM_PENDING {
				delete(c.pending, request)
			}
		}
		left += len(c.pending)
	}
	return left
}

func mapMemory(size int) ([]byte, error) {
	start, err := unix.MmapPtr(-1, 0, nil, uintptr(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, err
	}
	return unsafe.Slice((*byte)(start), size), nil
}

// unmap frees a link's memory. If a peer on this host may yet read or write it
// from outside, its addresses stay taken, and the attempt fails.
func unmap(memory []byte, exposed bool) {
	start, size := unsafe.Pointer(unsafe.SliceData(memory)), uintptr(len(memory))
	if exposed {
		_, _ = unix.MmapPtr(-1, 0, start, size, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_FIXED|unix.MAP_NORESERVE)
	} else if size > 0 {
		_ = unix.MunmapPtr(start, size)
	}
}
