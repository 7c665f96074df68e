package launch

import (
	"slices"

	"golang.org/x/sys/unix"

	"gocomm/cmd/gocomm/internal/proc"
)

// isFrozen goes by the member and the job's verdict too, since the wait status of a wrapper shows nothing.
func (p *process) isFrozen() bool { return p.frozen || p.memberStopped || p.lost }

// isStopped is false for a process that cannot be read.
func isStopped(pid int) bool {
	process, _ := proc.Read(pid)
	return process.State == 'T'
}

// heedVerdicts acts on the ranks that the job holds lost by silence. The caller holds the lock.
func (j *job) heedVerdicts() {
	if j.termed || j.suspended { // SIGTERM comes with SIGCONT, and what was frozen until then must stay known.
		return
	}
	failed := j.anySlotFailed() // The survivors may then all end before a verdict of theirs has come.
	for _, p := range j.running {
		p.lost, p.memberStopped = false, failed && slices.ContainsFunc(j.supervisor.Members(p.slot), isStopped)
	}
	for _, silence := range j.supervisor.Silent() {
		if silence.Slot < 0 || silence.Slot >= j.Size {
			continue
		}
		p := j.slots[silence.Slot]
		if p.pid == 0 || p.reaped {
			continue
		}
		p.lost = silence.Quorum || isStopped(silence.PID)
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
