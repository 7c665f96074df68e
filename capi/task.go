package main

import (
	"context"
	"sync"
	"time"

	"gocomm/core"
	"gocomm/internal/settings"
	"gocomm/internal/status"
)

// task runs a blocking call of core in a goroutine, to make a request of it. It
// is that call's context too, and so learns when the call first has to wait.
type task struct {
	context.Context
	cancel context.CancelFunc

	once   sync.Once
	begun  chan struct{} // closed when the call first waits, or ends
	waited bool

	ended chan struct{}
	err   error
}

// perform does work on the calling thread, or starts it if the options ask for
// a request. So work must own its inputs, and write the out-pointers itself.
func (o options) perform(patience time.Duration, work func(context.Context) error) (request, error) {
	ctx, cancel := o.context()
	if o.request == nil || o.flags&core.Cached != 0 { // What is cached needs no wait.
		defer cancel()
		return request{}, work(ctx)
	}
	t := &task{Context: ctx, cancel: cancel, begun: make(chan struct{}), ended: make(chan struct{})}
	go t.run(work)

	// Core checks its arguments before it waits, so a bad one is refused at once.
	<-t.begun
	if !t.waited {
		return request{}, t.err
	}
	return request{task: t, patience: patience}, nil
}

func (t *task) run(work func(context.Context) error) {
	status.Guard(func(err *status.Error) { t.err = err }, func() { t.err = work(t) })
	t.cancel()
	close(t.ended)
	t.once.Do(func() { close(t.begun) })
}

// Done implements context.Context.
func (t *task) Done() <-chan struct{} {
	t.once.Do(func() {
		t.waited = true
		close(t.begun)
	})
	return t.Context.Done()
}

func (t *task) ready(patience time.Duration) bool {
	select {
	case <-t.ended:
		return true
	default:
	}
	if patience == 0 {
		return false
	} else if patience < 0 {
		patience = settings.Forever
	}
	timer := time.NewTimer(patience)
	defer timer.Stop()
	select {
	case <-t.ended:
		return true
	case <-timer.C:
		return false
	}
}
