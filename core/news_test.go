package core

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestAFreezeDoesNotUseUpTheWaitForAVerdict(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ep := &epoch{changed: make(chan struct{})}
		frozen, arrived := false, false
		require.True(t, ep.awaitNews(t.Context(), func() bool {
			if !frozen {
				frozen = true
				time.Sleep(time.Minute)
				time.AfterFunc(time.Millisecond, func() { ep.update(func() { arrived = true }) })
			}
			return arrived
		}))
	})
}
