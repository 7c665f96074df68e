package ucx

// #include "shim.h"
import "C"

// greeting holds back what a channel sends over a network, until an empty message
// has come from the peer. That shows that the peer's endpoint is connected.
//
// Unlike that message, a link's or lane's first send asks the peer to wire up. Were
// its answer left waiting for the connection, UCX 1.13 would abort on dropping it.
type greeting struct {
	awaited bool
	arrival C.struct_shim_request
	held    []heldSend
}

type heldSend struct {
	buffer  []byte
	number  uint64
	sync    C.int
	request C.struct_shim_request
}

const (
	greetingNumber = 1<<numberBits - 1
	// statusHeld is none of UCX's. The handle of such a request is its place in held.
	statusHeld = C.SHIM_PENDING + 1
)

func (c *channel) greet() {
	if sent := C.shim_send(&c.c, c.endpoint, 0, 0, C.uint64_t(c.self|greetingNumber), 0); sent.handle != 0 {
		C.shim_forget(sent.handle)
	} else {
		c.check(sent.status)
	}
	if c.greeting.arrival = c.recv(nil, greetingNumber); !c.endGreeting() {
		c.ungreeted = append(c.ungreeted, c)
	}
}

func (g *greeting) hold(buffer []byte, number uint64, sync C.int) C.struct_shim_request {
	request := C.struct_shim_request{handle: C.uintptr_t(len(g.held)), status: statusHeld}
	g.held = append(g.held, heldSend{buffer, number, sync, request})
	return request
}

// endGreeting starts the sends that were held, once it may. It reports whether the wait is over.
func (c *channel) endGreeting() bool {
	g := &c.greeting
	if !c.usable() || !c.done(&g.arrival) {
		return c.err != nil
	}
	g.awaited = false
	for i := range g.held {
		if h := &g.held[i]; c.usable() {
			h.request, h.buffer = c.send(h.buffer, h.number, h.sync), nil
		}
	}
	return true
}
