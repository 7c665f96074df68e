package main

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gocomm/cmd/gocomm/internal/bench"
)

func TestBenchChecksEveryCall(t *testing.T) {
	t.Parallel()
	for _, transport := range []string{"shm", "tcp"} {
		s := gocomm(t, "bench", "-n", "3", "--json", "--calls", "all", "--sizes", "0,8,70kB", "--time", "1ms", "--transports", transport)
		require.Zero(t, s.run())
		var results bench.Results
		require.NoError(t, json.Unmarshal([]byte(s.stdout.String()), &results))
		assert.Equal(t, 3, results.Ranks)
		assert.Equal(t, transport, results.Transport)
		assert.Len(t, results.Results, 3*(len(bench.Calls())-1)+1) // A barrier has no size.
		for _, result := range results.Results {
			assert.Positive(t, result.Microseconds)
		}
	}
}

func TestBenchUnderALauncher(t *testing.T) {
	t.Parallel()
	s := gocomm(t, "run", "-n", "3", self, "bench", "--sizes", "4KiB", "--time", "1ms")
	require.Zero(t, s.run())
	require.Len(t, s.stdout.lines(), 5)
	assert.Contains(t, s.stdout.lines()[0], "3 ranks over shm")
	assert.Regexp(t, `^\[0\] allreduce +4 KiB +[\d.]+ +[\d.]+$`, s.stdout.lines()[4])
}

func TestBenchRefusesABadTransportOnce(t *testing.T) {
	t.Parallel()
	s := gocomm(t, "bench", "--transports", "pigeon")
	assert.NotZero(t, s.run())
	assert.Contains(t, s.stderr.String(), "pigeon")
	assert.Len(t, s.stderr.lines(), 1)
}
