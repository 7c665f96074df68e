package core_test

import (
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"gocomm/core"
)

// inOwnPidSpace hides a child's exit from the other ranks, as another host would.
func inOwnPidSpace(t *testing.T) *exec.Cmd {
	t.Helper()
	attributes := &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWPID | syscall.CLONE_NEWUSER}
	trial, cmd := exec.Command("true"), exec.Command(os.Args[0])
	trial.SysProcAttr, cmd.SysProcAttr = attributes, attributes
	if err := trial.Run(); err != nil {
		require.NotEqual(t, "true", os.Getenv("CI"), "no pid namespace can be made: %v", err)
		t.Skipf("no pid namespace can be made: %v", err)
	}
	return cmd
}

func TestARestartOnTheSamePortIsProofForAQuorum(t *testing.T) {
	const failureTimeout = 2 * time.Second
	address := startRendezvous(t, 2).Ticket()
	env := []string{fmt.Sprint("GOCOMM_PORTS=", freePort(t)), "GOCOMM_FAILURE_TIMEOUT=" + failureTimeout.String()}
	zero := startChildAs(t, inOwnPidSpace(t), address, 0, env...)
	one := config(address, 1)
	one.FailureTimeout = failureTimeout
	j, errs := initAll(one)
	defer j.finalize()
	require.NoError(t, errs[0])
	require.Equal(t, "<nil>", zero.answer())
	zero.tell("sum")
	j.requireWorks(t)
	zero.kill()
	nextEvent(t, j[0], core.EventFailed)
	time.Sleep(failureTimeout / 4) // The lease runs out.
	_, err := j[0].Reform(ctx, 2, 0)
	requireError(t, err, core.ErrNoQuorum, 0)

	zero = startChildAs(t, inOwnPidSpace(t), address, 0, env...)
	nextEvent(t, j[0], core.EventJoiner)
	next := j.reform(t, 2)
	zero.tell("sum")
	next.requireWorks(t)
}

func TestAJoinerWithNoTransportInCommonIsTurnedAway(t *testing.T) {
	m := startMixedJob(t, 2, "shm", patience)
	refusal := startChild(t, m.ticket, 2, "GOCOMM_TRANSPORTS=tcp").answer()
	require.Regexp(t, "this process allows tcp and .* allows shm.*GOCOMM_TRANSPORTS", refusal)
	joiner := config(m.ticket, 2)
	joiner.Transports = "tcp"
	_, err := core.Init(ctx, joiner)
	requireError(t, err, core.ErrUnsupported, -1)

	m.child.tell("reform")
	next := m.reform(t, 1)
	require.Equal(t, 2, next[0].Size())
	m.child.tell("sum")
	next.requireWorks(t)
	m.child.kill()
}
