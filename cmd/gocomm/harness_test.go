package main

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"gocomm/cmd/gocomm/internal/proc"
)

// deadline bounds every wait. No test depends on its length.
const deadline = 60 * time.Second

// self is the test binary. It also plays the command and the ranks, so that
// the race detector covers them.
var self string

func TestMain(m *testing.M) {
	switch {
	case len(os.Args) < 2 || strings.HasPrefix(os.Args[1], "-test."):
		var err error
		if self, err = os.Executable(); err != nil {
			panic(err)
		}
		os.Exit(m.Run())
	case os.Args[1] == "play":
		play(os.Args[2], os.Args[3:])
	default:
		main()
	}
}

type syncBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (b *syncBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *syncBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}

func (b *syncBuffer) lines() []string {
	return strings.Split(strings.TrimSuffix(b.String(), "\n"), "\n")
}

// session is one use of the command.
type session struct {
	*exec.Cmd
	t              *testing.T
	mark           string // in the environment of every descendant
	stdout, stderr syncBuffer
	ended          chan struct{}
}

// gocomm prepares the command, in a directory of its own.
func gocomm(t *testing.T, args ...string) *session {
	s := &session{Cmd: exec.Command(self, args...), t: t, mark: "TEST_MARK=" + rand.Text(), ended: make(chan struct{})}
	s.Env = slices.DeleteFunc(os.Environ(), func(entry string) bool {
		return strings.HasPrefix(entry, "GOCOMM_") || strings.HasPrefix(entry, "PYTHONUNBUFFERED=")
	})
	s.Env = append(s.Env, s.mark, "GOCOMM_INTERFACE=lo", "GORACE=halt_on_error=1 atexit_sleep_ms=0")
	s.Stdout, s.Stderr, s.Dir = &s.stdout, &s.stderr, t.TempDir()
	s.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	return s
}

// shell prepares a job whose ranks run a script.
func shell(t *testing.T, flags, script string) *session {
	return gocomm(t, slices.Concat([]string{"run"}, strings.Fields(flags), []string{"--", "sh", "-c", script})...)
}

// ranks prepares a job whose ranks play a part from ranks_test.go.
func ranks(t *testing.T, flags string, part ...string) *session {
	return gocomm(t, slices.Concat([]string{"run"}, strings.Fields(flags), []string{"--", self, "play"}, part)...)
}

func (s *session) with(env ...string) *session {
	s.Env = append(s.Env, env...)
	return s
}

func (s *session) start() *session {
	s.t.Helper()
	require.NoError(s.t, s.Start())
	go func() {
		defer close(s.ended)
		_ = s.Wait()
	}()
	s.t.Cleanup(func() {
		for _, p := range s.processes() {
			_ = syscall.Kill(p.PID, syscall.SIGKILL)
		}
		if s.t.Failed() {
			s.t.Logf("stdout:\n%.4000s\nstderr:\n%.4000s", s.stdout.String(), s.stderr.String())
		}
	})
	return s
}

// wait returns the status, and checks that the command has outlived all its descendants.
func (s *session) wait() int {
	s.t.Helper()
	select {
	case <-s.ended:
	case <-time.After(deadline):
		require.FailNow(s.t, "the command did not end", "running: %v", s.processes())
	}
	if s.ProcessState.Exited() {
		require.Empty(s.t, s.processes())
	}
	return s.ProcessState.ExitCode()
}

func (s *session) run() int {
	s.t.Helper()
	return s.start().wait()
}

func (s *session) signal(signal syscall.Signal) {
	s.t.Helper()
	require.NoError(s.t, s.Process.Signal(signal))
}

// processes lists the living processes that came from this command.
func (s *session) processes() []proc.Process {
	return slices.DeleteFunc(proc.All(), func(p proc.Process) bool {
		env, _ := proc.Environ(p.PID)
		return !slices.Contains(env, s.mark)
	})
}

func (s *session) keeper() int {
	s.t.Helper()
	children := proc.Children(proc.All(), s.Process.Pid)
	require.Len(s.t, children, 1)
	return children[0].PID
}

func (s *session) until(what string, done func() bool) {
	s.t.Helper()
	for end := time.Now().Add(deadline); !done(); time.Sleep(5 * time.Millisecond) {
		require.True(s.t, time.Now().Before(end), "still waiting for %s", what)
	}
}

// expect waits until standard output has had text so many times.
func (s *session) expect(times int, text string) *session {
	s.t.Helper()
	s.until(fmt.Sprintf("%d of %q", times, text), func() bool { return strings.Count(s.stdout.String(), text) >= times })
	return s
}

func (s *session) expectNoProcess() {
	s.t.Helper()
	s.until("all processes to end", func() bool { return len(s.processes()) == 0 })
}

// pidOf finds the pid in a rank's latest "ready PID".
func (s *session) pidOf(rank int) int {
	s.t.Helper()
	found := regexp.MustCompile(fmt.Sprintf(`\[%d\] ready (\d+)`, rank)).FindAllStringSubmatch(s.stdout.String(), -1)
	require.NotEmpty(s.t, found)
	pid, err := strconv.Atoi(found[len(found)-1][1])
	require.NoError(s.t, err)
	return pid
}

func (s *session) lastWords() string {
	lines := s.stderr.lines()
	return lines[len(lines)-1]
}

// need skips a test that this machine cannot run, except in CI.
func need(t *testing.T, command ...string) {
	t.Helper()
	if out, err := exec.Command(command[0], command[1:]...).CombinedOutput(); err != nil {
		require.NotEqual(t, "true", os.Getenv("CI"), "%v: %v: %s", command, err, out)
		t.Skipf("%v: %v: %s", command, err, out)
	}
}
