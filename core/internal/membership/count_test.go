//go:build !race

package membership

const (
	defaultSchedules = 10000
	largeJob         = 4096
)
