package bench

import (
	"encoding/binary"
	"math"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestSizes(t *testing.T) {
	for text, want := range map[string]int{"0": 0, "5": 8, " 8 B": 8, "4k": 4096, "4kB": 4000, "1.5MiB": 3 << 19, "4 GIB": 4 << 30} {
		got, err := parseSize(text)
		require.NoError(t, err)
		assert.Equal(t, want, got, text)
	}
	for _, text := range []string{"", "k", "-1", "nan", "inf", "5GiB", "1kk", "1e99"} {
		_, err := parseSize(text)
		assert.ErrorContains(t, err, "not a size", text)
	}
}

func TestJSON(t *testing.T) {
	var text strings.Builder
	results := Results{Format: jsonFormat, Version: "0.1.0", Ranks: 2, Transport: "shm,tcp", Results: []Result{{"send", 8, 0.5, 0.016, 100}}}
	require.NoError(t, results.WriteJSON(&text))
	assert.JSONEq(t, `{"format": 1, "version": "0.1.0", "ranks": 2, "transport": "shm,tcp", "results": [
		{"call": "send", "bytes": 8, "microseconds": 0.5, "gigabytes_per_second": 0.016, "iterations": 100}]}`, text.String())
}

func TestCheckNoticesOneWrongElement(t *testing.T) {
	for _, k := range kinds {
		if k.want == nil {
			continue
		}
		rank := 1
		if k.onlyRootReceives {
			rank = 0
		}
		c := newCase(k, rank, 3, 400)
		fill := func() {
			for i := range len(c.recv) / elementSize {
				binary.NativeEndian.PutUint32(c.recv[i*elementSize:], math.Float32bits(k.want(c, i)))
			}
		}
		fill()
		require.NoError(t, c.check(), k.name)
		require.ErrorContains(t, c.check(), "wrong result", "%s: an old result passed", k.name)
		fill()
		c.recv[len(c.recv)-1] ^= 1
		require.ErrorContains(t, c.check(), "wrong result", k.name)
	}
}
