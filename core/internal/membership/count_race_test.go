//go:build race

package membership

// The simulator has one goroutine a schedule, so the race detector only slows it.
const (
	defaultSchedules = 200
	largeJob         = 256
)
