package launch

import (
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"gocomm/cmd/gocomm/internal/proc"
)

// lookInterval is the least time between two readings of the process table for stopped ranks.
const lookInterval = 500 * time.Millisecond

// isFrozen goes by the verdicts too, since the wait status of a wrapper shows nothing.
func (p *process) isFrozen() bool { return p.frozen || p.lost }

// isStopped is false for a process that cannot be read.
func isStopped(pid int) bool {
	process, _ := proc.Read(pid)
	return process.State == 'T'
}

// stoppedUnder lists, by pid, the stopped ones among a process and its descendants.
// A debugger's stop is another state.
func stoppedUnder(table []proc.Process) map[int][]int {
	parents, stopped := map[int]int{}, map[int][]int{}
	for _, p := range table {
		parents[p.PID] = p.Parent
	}
	for _, p := range table {
		// The table is not of one instant, so a reused pid could close a circle.
		for pid, depth := p.PID, 0; p.State == 'T' && pid != 0 && depth < len(table); pid, depth = parents[pid], depth+1 {
			stopped[pid] = append(stopped[pid], p.PID)
		}
	}
	return stopped
}

// lookForStopped notes which ranks are stopped. After a failure, nobody may be left to accuse them.
// It counts looks and not time, since the keeper may itself be stopped with the rest.
func (j *job) lookForStopped(now time.Time) {
	j.mu.Lock()
	due := len(j.failures) > 0 && len(j.waiting) == 0 && !j.termed && !j.suspended && now.Sub(j.lookedAt) >= lookInterval
	j.mu.Unlock()
	if !due {
		return
	}
	stopped := stoppedUnder(proc.All())
	j.mu.Lock()
	defer j.mu.Unlock()
	j.lookedAt = now
	failed := j.anySlotFailed()
	for _, p := range j.running {
		// Outside the job, nothing tells a wrapper's program from a program's child.
		// That guess is not worth a healthy rank while the job can still succeed.
		members := j.supervisor.Members(p.slot)
		if slices.ContainsFunc(stopped[p.pid], func(pid int) bool { return failed && len(members) == 0 || slices.Contains(members, pid) }) {
			p.seenStopped++
		} else {
			p.seenStopped = 0
		}
	}
}

// heedVerdicts acts on the ranks that are lost by silence, or by a long stop. The caller holds the lock.
func (j *job) heedVerdicts() {
	if j.termed || j.suspended { // SIGTERM comes with SIGCONT, and what was frozen until then must stay known.
		return
	}
	for _, p := range j.running {
		p.lost = time.Duration(p.seenStopped-1)*lookInterval >= j.failureTimeout
	}
	for _, silence := range j.supervisor.Silent() {
		if silence.Slot < 0 || silence.Slot >= j.Size {
			continue
		}
		p := j.slots[silence.Slot]
		if p.pid == 0 || p.reaped {
			continue
		}
		p.lost = p.lost || silence.Quorum || isStopped(silence.PID)
		if silence.Quorum && !j.stopping && j.restartsLeft > j.beingKilled() {
			j.killFrozen(p)
		} else if silence.Quorum && !p.killed {
			j.noteNoRestart(p, p.String()+" is frozen")
		}
	}
}

// beingKilled counts the frozen ranks that are about to use up a restart.
func (j *job) beingKilled() (count int) {
	for _, p := range j.running {
		if p.killed {
			count++
		}
	}
	return count
}

// killFrozen ends a rank that has not been reaped, as a failure.
func (j *job) killFrozen(p *process) {
	p.killed = true
	_ = unix.Kill(-p.pid, unix.SIGKILL)
	_ = unix.Kill(p.pid, unix.SIGKILL) // It may have left the group that it led.
}

// clearWayForReplacements kills the stopped ranks that are all that is left of the
// last epoch. No quorum has condemned them, but a replacement would wait for them forever.
func (j *job) clearWayForReplacements() {
	var lost []*process
	var others []int
	replacements := false
	j.mu.Lock()
	for _, p := range j.running {
		if p.lost && !p.killed && !j.stopping && !j.suspended {
			lost = append(lost, p)
		} else {
			others, replacements = append(others, p.slot), replacements || p.restarts > 0
		}
	}
	j.mu.Unlock()
	inLastEpoch := func(p *process) bool { return j.supervisor.InLastEpoch(p.slot) }
	if !replacements || !slices.ContainsFunc(lost, inLastEpoch) || slices.ContainsFunc(others, j.supervisor.InLastEpoch) {
		return
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	for _, p := range lost {
		if !p.reaped {
			j.killFrozen(p)
		}
	}
}
