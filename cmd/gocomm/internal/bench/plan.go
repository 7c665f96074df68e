// Package bench times calls on a communicator, and checks what they deliver.
// It calls only the public Go API, and does not know how its ranks were started.
package bench

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
)

// maxBuffer is the most that a case may ask of one buffer.
const maxBuffer = 4 << 30

// Plan is what to measure: each call at each size.
type Plan struct {
	kinds []kind
	sizes []int
	each  time.Duration
}

// Calls lists the calls that can be measured.
func Calls() []string {
	var names []string
	for _, k := range kinds {
		names = append(names, k.name)
	}
	return names
}

// NewPlan reads the names of calls, and sizes such as "64KiB". Each case runs for about each.
func NewPlan(calls, sizes []string, each time.Duration) (Plan, error) {
	plan := Plan{each: each}
	for _, text := range calls {
		name := strings.ReplaceAll(strings.ToLower(strings.TrimSpace(text)), "-", "_")
		if i := slices.Index(Calls(), name); i >= 0 {
			plan.kinds = append(plan.kinds, kinds[i])
		} else if name == "all" {
			plan.kinds = append(plan.kinds, kinds...)
		} else {
			return plan, fmt.Errorf("there is no call %q; choose from %s", text, strings.Join(Calls(), ", "))
		}
	}
	for _, text := range sizes {
		size, err := parseSize(text)
		if err != nil {
			return plan, err
		}
		plan.sizes = append(plan.sizes, size)
	}
	if len(plan.kinds) == 0 || len(plan.sizes) == 0 {
		return plan, errors.New("give at least one call and one size")
	}
	return plan, nil
}

// Fits says why the plan cannot run on so many ranks, if it cannot.
func (p Plan) Fits(ranks int) error {
	for _, k := range p.kinds {
		if k.name == "send" && ranks < 2 {
			return errors.New("send needs at least 2 ranks; give more, or choose other --calls")
		}
		if size := slices.Max(p.sizes); (k.sendsToEach || k.receivesFromEach) && size > maxBuffer/ranks {
			return fmt.Errorf("%s of %s on %d ranks needs a buffer above the limit of %s",
				k.name, formatSize(size), ranks, formatSize(maxBuffer))
		}
	}
	return nil
}

var units = map[string]float64{
	"": 1, "b": 1,
	"k": 1 << 10, "kib": 1 << 10, "kb": 1e3,
	"m": 1 << 20, "mib": 1 << 20, "mb": 1e6,
	"g": 1 << 30, "gib": 1 << 30, "gb": 1e9,
}

// parseSize rounds up to a whole number of elements.
func parseSize(text string) (int, error) {
	lower := strings.ToLower(strings.TrimSpace(text))
	digits := strings.TrimRight(lower, "kmgib")
	number, err := strconv.ParseFloat(strings.TrimSpace(digits), 64)
	unit, known := units[lower[len(digits):]]
	if bytes := number * unit; err == nil && known && bytes >= 0 && bytes <= maxBuffer {
		return (int(bytes) + elementSize - 1) / elementSize * elementSize, nil
	}
	return 0, fmt.Errorf("%q is not a size from 0 to %s, such as 8, 4kB or 1.5MiB", text, formatSize(maxBuffer))
}

func formatSize(bytes int) string {
	unit := "B"
	for _, larger := range []string{"KiB", "MiB", "GiB"} {
		if bytes == 0 || bytes%1024 != 0 {
			break
		}
		bytes, unit = bytes/1024, larger
	}
	return fmt.Sprintf("%d %s", bytes, unit)
}
