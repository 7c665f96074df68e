package core

import (
	"context"
	"time"

	"gocomm/internal/settings"
)

// withDefault makes a control call's own context from its caller's, with a timeout
// if that has no deadline.
func withDefault(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	if _, has := ctx.Deadline(); has {
		return context.WithCancel(causeless{ctx})
	}
	return context.WithTimeout(causeless{ctx}, timeout)
}

// causeless hides the cause of a caller's context, which package context finds through
// Value. Inside the library a cause is the call's result, so it must be the library's own.
type causeless struct{ context.Context }

func (causeless) Value(any) any { return nil }

// AfterFunc spares each derived context a goroutine.
func (c causeless) AfterFunc(f func()) (stop func() bool) { return context.AfterFunc(c.Context, f) }

// within applies the timeout of a Call.
func within(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	switch {
	case timeout == 0:
		return context.WithCancel(ctx)
	case timeout < 0:
		timeout = settings.Forever
	}
	return context.WithTimeout(ctx, timeout)
}
