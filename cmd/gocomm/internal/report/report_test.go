package report

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gocomm/internal/tooling"
)

// jobIn makes a job whose members are all at one point.
func jobIn(size int, call string) *tooling.Job {
	job := &tooling.Job{Started: true, Size: size, Epoch: 1}
	for rank := range size {
		job.Members = append(job.Members, tooling.Member{
			Process: tooling.Process{Slot: rank, Host: "node-a", PID: 100 + rank}, Rank: rank,
			Health: tooling.Healthy, Collectives: 412, Fences: 2, Call: call, CallTime: 90 * time.Second,
		})
	}
	return job
}

func TestOddRanksAreListedAndTheRestGrouped(t *testing.T) {
	job := jobIn(1000, "allreduce #412")
	job.Members[2].Call, job.Members[2].Collectives = "", 411
	job.Members[5].Health, job.Members[5].Detail = tooling.Silent, "no answer"
	job.Members[6].Health, job.Members[6].Detail = tooling.Leaving, "evicted"
	job.Joiners = []tooling.Process{{Slot: 3, Host: "node\x1b", PID: 7}}
	assert.Equal(t, `Epoch 1, 1000 members.

ranks 0, 1, 3, 4, 7-999   ok       in allreduce #412 for 1m30s
rank 2 (node-a, pid 102)  ok       outside the library, after 411 collectives and 2 fences
rank 5 (node-a, pid 105)  silent   no answer
rank 6 (node-a, pid 106)  leaving  in allreduce #412 for 1m30s; evicted

Waiting for a reform to admit them:
  node\x1b, pid 7, for slot 3

Holding up the rest:
  rank 2 has entered 411 of 412 collectives
  rank 5 does not answer
`, Text(job))
}

func TestHoldups(t *testing.T) {
	for name, c := range map[string]struct {
		call   string
		change func(m []tooling.Member)
		want   map[int]string
	}{
		"behind in fences": {"fence #2", func(m []tooling.Member) { m[1].Call, m[1].Fences = "recv", 1 },
			map[int]string{1: "has entered 1 of 2 fences"}},
		"behind, but nobody waits for that": {"recv", func(m []tooling.Member) { m[1].Call, m[1].Collectives = "", 3 },
			map[int]string{}},
		"the end of a chain": {"recv", func(m []tooling.Member) { m[0].WaitsFor, m[1].WaitsFor, m[2].Call = []int{1}, []int{2}, "" },
			map[int]string{2: "is awaited by rank 1"}},
		"a lost rank is not waited for": {"barrier #412", func(m []tooling.Member) { m[1] = tooling.Member{Rank: 1, Health: tooling.Lost} },
			map[int]string{}},
	} {
		job := jobIn(3, c.call)
		c.change(job.Members)
		assert.Equal(t, c.want, holdups(job), name)
	}
}

func TestDeadlockIsSuggested(t *testing.T) {
	assert.Contains(t, Text(jobIn(2, "recv")), "waiting for each other")
	assert.Contains(t, Text(jobIn(2, "")), "No rank is holding up")
}

func TestJSON(t *testing.T) {
	text, err := JSON(jobIn(1, "recv"))
	require.NoError(t, err)
	assert.True(t, strings.HasSuffix(string(text), "\n"))
	assert.JSONEq(t, `{"format": 1, "started": true, "size": 1, "missing": [], "epoch": 1, "broken": "",
		"members": [{"rank": 0, "member": 0, "host": "node-a", "pid": 100, "health": "ok", "detail": "",
			"collectives": 412, "fences": 2, "call": "recv", "call_seconds": 90, "waits_for": []}],
		"joiners": [], "joiners_needed": 0, "holding_up": []}`, string(text))
}
