package main

import (
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestKeepGoingSucceedsWithoutTheLostRank(t *testing.T) {
	t.Parallel()
	s := ranks(t, "-n 4 --keep-going", "elastic", "1").start().expect(4, "ready")
	kill(s, 0, syscall.SIGKILL)
	assert.Zero(t, s.wait())
	assert.Equal(t, 3, strings.Count(s.stdout.String(), "epoch 1 restarts 0 sum 6"))
	assert.Regexp(t, `gocomm: rank 0 \(pid \d+\) was killed by SIGKILL; the others go on`, s.stderr.String())
}

func TestKeepGoingFailsWithAMemberOfTheLastEpoch(t *testing.T) {
	t.Parallel()
	s := ranks(t, "-n 3 --keep-going", "elastic", "1", "9").start().expect(3, "ready")
	kill(s, 2, syscall.SIGKILL)
	assert.Equal(t, 9, s.wait())
	assert.Contains(t, s.lastWords(), "rank 0")
}

func TestALossWithNoReformIsAFailure(t *testing.T) {
	t.Parallel()
	for _, flags := range []string{"--keep-going", "--max-restarts 1", "--keep-going --max-restarts 1"} {
		t.Run(flags, func(t *testing.T) {
			t.Parallel()
			// The survivors exit 0, and the replacement hangs before its init.
			s := shell(t, "-n 3 "+flags, `[ $GOCOMM_RESTARTS = 0 ] && exec "$SELF" play shrug; exec sleep 600`).
				with("SELF="+self).start().expect(3, "ready")
			kill(s, 1, syscall.SIGKILL)
			assert.Equal(t, 137, s.wait())
			assert.Contains(t, s.lastWords(), "first failure: rank 1")
		})
	}
}

func TestKeepGoingWithAProgramThatNeverInits(t *testing.T) {
	t.Parallel()
	s := shell(t, "-n 2 --keep-going", `[ $GOCOMM_RANK = 0 ] && exit 4; sleep 1.5; echo finished`)
	assert.Equal(t, 4, s.run())
	assert.Equal(t, "[1] finished\n", s.stdout.String())
}

func TestExcludedFrozenRankIsStopped(t *testing.T) {
	t.Parallel()
	for flags, status := range map[string]int{"-n 3 --keep-going": 0, "-n 3": 1} {
		t.Run(flags, func(t *testing.T) {
			t.Parallel()
			s := ranks(t, flags, "elastic", "1").with("GOCOMM_FAILURE_TIMEOUT=2s").start().expect(3, "ready")
			kill(s, 1, syscall.SIGSTOP)
			assert.Equal(t, status, s.wait())
			assert.Equal(t, 2, strings.Count(s.stdout.String(), "epoch 1 restarts 0 sum 3"))
			assert.Contains(t, s.stderr.String(), "stopping what is left of it: rank 1")
		})
	}
}

func TestRestartedRankRejoins(t *testing.T) {
	t.Parallel()
	s := ranks(t, "-n 4 --max-restarts 1", "elastic", "4").start().expect(4, "ready")
	kill(s, 2, syscall.SIGKILL)
	assert.Zero(t, s.wait())
	assert.Equal(t, 3, strings.Count(s.stdout.String(), "epoch 1 restarts 0 sum 10"))
	assert.Contains(t, s.stdout.lines(), "[2] epoch 1 restarts 1 sum 10")
	assert.Contains(t, s.stderr.String(), "restart 1 of 1")
}

func TestReplacementThatIsNeverAdmittedIsStopped(t *testing.T) {
	t.Parallel()
	s := shell(t, "-n 3 --max-restarts 1", `[ $GOCOMM_RESTARTS = 0 ] && exec "$SELF" play elastic 1; exec sleep 600`).
		with("SELF="+self).start().expect(3, "ready")
	kill(s, 2, syscall.SIGKILL)
	assert.Zero(t, s.wait())
	assert.Equal(t, 2, strings.Count(s.stdout.String(), "sum 3"))
}

func TestRestartBeforeTheJobStarts(t *testing.T) {
	t.Parallel()
	s := shell(t, "-n 3 --max-restarts 2", `[ $GOCOMM_RANK = 1 -a $GOCOMM_RESTARTS -lt 2 ] && exit 1; exec "$SELF" play sum`).
		with("SELF=" + self)
	assert.Zero(t, s.run())
	assert.Equal(t, 3, strings.Count(s.stdout.String(), "sum 6"))
}

func TestRestartOfAProgramThatNeverInits(t *testing.T) {
	t.Parallel()
	s := shell(t, "-n 2 --max-restarts 1", `case $GOCOMM_RANK$GOCOMM_RESTARTS in 10) exit 1;; 11) sleep 0.5; echo finished;; esac`)
	assert.Zero(t, s.run())
	assert.Equal(t, "[1] finished\n", s.stdout.String())
}

func TestOnlyMemberIsRestartedIntoANewJob(t *testing.T) {
	t.Parallel()
	s := shell(t, "-n 1 --max-restarts 1", `[ $GOCOMM_RESTARTS = 0 ] && exec "$SELF" play sum-forever; exec "$SELF" play sum`).
		with("SELF="+self).start().expect(1, "ready")
	kill(s, 0, syscall.SIGKILL)
	assert.Zero(t, s.wait())
	assert.Contains(t, s.stdout.lines(), "[0] sum 1")
}

func TestRestartsAreCountedInAll(t *testing.T) {
	t.Parallel()
	s := shell(t, "-n 2 --max-restarts 3", `echo life $GOCOMM_RESTARTS; exit 6`)
	assert.Equal(t, 6, s.run())
	assert.Equal(t, 3, strings.Count(s.stderr.String(), "restarting it"))
	assert.LessOrEqual(t, len(s.stdout.lines()), 2+3)

	s = shell(t, "-n 1 --max-restarts 2", `echo life $GOCOMM_RESTARTS; exit 6`)
	assert.Equal(t, 6, s.run())
	assert.ElementsMatch(t, []string{"[0] life 0", "[0] life 1", "[0] life 2"}, s.stdout.lines())
	assert.Contains(t, s.stderr.String(), "exited with status 6; no restarts are left (--max-restarts 2)")
}

func TestFailedRanksChildrenDoNotOutliveIt(t *testing.T) {
	t.Parallel()
	s := shell(t, "-n 1 --max-restarts 1", `if [ $GOCOMM_RESTARTS = 0 ]; then sleep 600 & echo $! >child; exit 1; fi
		while kill -0 $(cat child) 2>/dev/null; do sleep 0.01; done`)
	assert.Zero(t, s.run())
}

// wrapped runs a part under a shell, whose wait status shows nothing of a freeze.
func wrapped(t *testing.T, flags, part string) *session {
	return shell(t, flags, `"$SELF" play `+part+`; exit $?`).with("SELF="+self, "GOCOMM_FAILURE_TIMEOUT=2s")
}

func TestFrozenRankIsReplaced(t *testing.T) {
	t.Parallel()
	s := wrapped(t, "-n 3 --max-restarts 1", "elastic 3").start().expect(3, "ready")
	kill(s, 2, syscall.SIGSTOP)
	assert.Zero(t, s.wait())
	assert.Contains(t, s.stdout.lines(), "[2] epoch 1 restarts 1 sum 6")
	assert.Regexp(t, `rank 2 \(pid \d+\) was frozen, and has been killed; restarting it`, s.stderr.String())
}

func TestAMinorityGetsNobodyKilled(t *testing.T) {
	t.Parallel()
	s := wrapped(t, "-n 3 --max-restarts 3", "straggle-in hang none").start().expect(3, "ready")
	kill(s, 1, syscall.SIGSTOP)
	kill(s, 2, syscall.SIGSTOP)
	s.until("rank 0 to hold both lost", func() bool { return strings.Count(s.stderr.String(), "is gone") >= 2 })
	statusWhen(s, "lost")
	expectState(s, 1, 'T')
	expectState(s, 2, 'T')
	assert.NotContains(t, s.stderr.String(), "gocomm: rank 1 (pid")
}

func TestAReplacementDoesNotWaitForAFrozenLastMember(t *testing.T) {
	t.Parallel()
	s := wrapped(t, "-n 2 --max-restarts 1", "elastic 2").start().expect(2, "ready")
	kill(s, 0, syscall.SIGSTOP)
	assert.Equal(t, 1, s.wait())
	assert.Regexp(t, `first failure: rank 0 \(pid \d+\) was frozen`, s.lastWords())
}

func TestFrozenRankUnderAWrapperIsStopped(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ flags, part string }{{"-n 3", "elastic 1"}, {"-n 3", "shrug"}, {"-n 3 --keep-going", "sum-forever"}} {
		t.Run(c.part, func(t *testing.T) {
			t.Parallel()
			s := wrapped(t, c.flags, c.part).start().expect(3, "ready")
			kill(s, 1, syscall.SIGSTOP)
			assert.Equal(t, 1, s.wait())
			assert.Regexp(t, `first failure: rank 1 \(pid \d+\) was frozen`, s.lastWords())
		})
	}
}

// unaccused runs a script whose ranks never hold each other lost, so that only the launcher can.
func unaccused(t *testing.T, flags, script string) *session {
	return shell(t, flags, "export GOCOMM_FAILURE_TIMEOUT=1h; "+script).with("SELF="+self, "GOCOMM_FAILURE_TIMEOUT=100ms")
}

func TestAStoppedRankThatNobodyIsLeftToAccuseIsEnded(t *testing.T) {
	t.Parallel()
	for flags, note := range map[string]string{
		"--keep-going":     `stopping what is left of it: rank 1`,
		"--max-restarts 2": `rank 1 \(pid \d+\) was frozen, and has been killed`,
	} {
		for name, script := range map[string]string{"plain": `exec "$SELF" play sum-forever`, "wrapped": `"$SELF" play sum-forever; exit $?`} {
			t.Run(flags+" "+name, func(t *testing.T) {
				t.Parallel()
				s := unaccused(t, "-n 3 "+flags, script).start().expect(3, "ready")
				kill(s, 1, syscall.SIGSTOP)
				expectState(s, 1, 'T')
				kill(s, 0, syscall.SIGKILL)
				assert.Equal(t, 137, s.wait())
				assert.Regexp(t, note, s.stderr.String())
			})
		}
	}
}

func TestAWrappedProgramThatIsStoppedOutsideTheJobIsEnded(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ first, wrapper string }{
		"before init":      {"true", ""},
		"after finalize":   {`"$SELF" play sum`, ""},
		"in another group": {"true", "timeout 600"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := unaccused(t, "-n 2 --keep-going", c.first+`; [ $GOCOMM_RANK = 0 ] && exit 4; `+c.wrapper+` sh -c 'kill -STOP $$'; exit $?`)
			assert.Equal(t, 4, s.run())
			assert.Contains(t, s.stderr.String(), "stopping what is left of it: rank 1")
		})
	}
}

func TestAFrozenRankWithNoRestartLeftIsNamed(t *testing.T) {
	t.Parallel()
	s := shell(t, "-n 3 --max-restarts 1 --keep-going", `[ $GOCOMM_RANK$GOCOMM_RESTARTS = 00 ] && exit 1; exec "$SELF" play elastic 3`).
		with("SELF="+self, "GOCOMM_FAILURE_TIMEOUT=2s").start().expect(3, "ready")
	kill(s, 2, syscall.SIGSTOP)
	s.until("the note", func() bool { return strings.Contains(s.stderr.String(), "is frozen; no restarts are left") })
}
