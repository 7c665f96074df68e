package bench

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"runtime"
	"slices"
	"strings"
	"time"

	"gocomm/core"
	"gocomm/internal/tooling"
)

const (
	samples = 5

	// jsonFormat changes only if a field changes its meaning or goes.
	jsonFormat = 1
)

// Results are those of a whole plan. Every one of them has been checked.
type Results struct {
	Format    int      `json:"format"`
	Version   string   `json:"version"`
	Ranks     int      `json:"ranks"`
	Transport string   `json:"transport"` // from this rank to the others
	Results   []Result `json:"results"`
}

// Result is the median time of one call at one size, on the slowest rank.
type Result struct {
	Call         string  `json:"call"`
	Bytes        int     `json:"bytes"`
	Microseconds float64 `json:"microseconds"`
	Bandwidth    float64 `json:"gigabytes_per_second"` // Bytes over that time
	Iterations   int     `json:"iterations"`
}

// Run measures a plan. Every rank must call it, with the same plan.
func Run(comm *core.Comm, plan Plan) (*Results, error) {
	if err := plan.Fits(comm.Size()); err != nil {
		return nil, err
	}
	results := &Results{Format: jsonFormat, Version: tooling.Version, Ranks: comm.Size()}
	for _, k := range plan.kinds {
		sizes := plan.sizes
		if k.want == nil { // It moves no data.
			sizes = []int{0}
		}
		for _, bytes := range sizes {
			result, err := measure(comm, newCase(k, comm.Rank(), comm.Size(), bytes), plan.each)
			if err != nil {
				return nil, err
			}
			results.Results = append(results.Results, result)
		}
	}
	var err error
	results.Transport, err = transports(comm)
	return results, err
}

func transports(comm *core.Comm) (string, error) {
	var names []string
	for step := 1; step < comm.Size(); step++ {
		peer, err := comm.Peer(context.Background(), (comm.Rank()+step)%comm.Size(), 0)
		if err != nil {
			return "", err
		}
		names = append(names, peer.Transport)
	}
	slices.Sort(names)
	return strings.Join(slices.Compact(names), ","), nil
}

func measure(comm *core.Comm, c *testCase, each time.Duration) (Result, error) {
	runtime.GC() // Not in the middle of a sample.
	// The first batch makes connections and touches pages, so it says nothing of speed.
	if _, err := batch(comm, c, 1); err != nil {
		return Result{}, err
	}
	var times []time.Duration
	iterations := 1
	for len(times) < samples {
		elapsed, err := batch(comm, c, iterations)
		if err != nil {
			return Result{}, err
		}
		if len(times) == 0 && elapsed < each/samples*2/3 {
			iterations = int(float64(iterations)*min(16, float64(each/samples)/float64(elapsed+1))) + 1
		} else {
			times = append(times, elapsed)
		}
	}
	slices.Sort(times)
	nanoseconds := float64(max(times[samples/2], 1)) / float64(iterations)
	if c.kind.name == "send" {
		nanoseconds /= 2
	}
	bytes := c.count * elementSize
	return Result{
		Call: c.kind.name, Bytes: bytes, Iterations: iterations * samples,
		Microseconds: nanoseconds / 1e3, Bandwidth: float64(bytes) / nanoseconds,
	}, nil
}

// batch times and checks some iterations, and gives every rank the slowest one's time.
func batch(comm *core.Comm, c *testCase, iterations int) (time.Duration, error) {
	ctx := context.Background()
	if _, err := comm.Do(ctx, core.Barrier()); err != nil {
		return 0, err
	}
	start := time.Now()
	if err := c.repeat(comm, iterations); err != nil {
		return 0, err
	}
	elapsed := binary.NativeEndian.AppendUint64(nil, uint64(time.Since(start)))
	if _, err := comm.Do(ctx, core.Allreduce(elapsed, elapsed, 1, core.Int64, core.Max)); err != nil {
		return 0, err
	}
	return time.Duration(binary.NativeEndian.Uint64(elapsed)), c.check()
}

// WriteJSON prints the results for a program.
func (r *Results) WriteJSON(w io.Writer) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(r)
}

// WriteTable prints the results for a person.
func (r *Results) WriteTable(w io.Writer) error {
	var out strings.Builder
	job := fmt.Sprintf("%d ranks over %s", r.Ranks, r.Transport)
	if r.Ranks == 1 {
		job = "1 rank"
	}
	fmt.Fprintf(&out, "gocomm %s, %s; every result was checked\n\n", r.Version, job)
	fmt.Fprintf(&out, "%-14s %12s %12s %9s\n", "call", "size", "time (µs)", "GB/s")
	for _, result := range r.Results {
		fmt.Fprintf(&out, "%-14s %12s %12.2f %9.3f\n", result.Call, formatSize(result.Bytes), result.Microseconds, result.Bandwidth)
	}
	_, err := io.WriteString(w, out.String())
	return err
}
