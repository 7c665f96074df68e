package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gocomm/cmd/gocomm/internal/proc"
	"gocomm/internal/tooling"
)

func TestRanksMeet(t *testing.T) {
	t.Parallel()
	s := ranks(t, "-n 4", "sum")
	require.Zero(t, s.run())
	for rank := range 4 {
		assert.Contains(t, s.stdout.lines(), fmt.Sprintf("[%d] sum 10", rank))
	}
	assert.Empty(t, s.stderr.String())
}

func TestEnvironment(t *testing.T) {
	t.Parallel()
	s := shell(t, "-n 2", `echo $GOCOMM_RANK/$GOCOMM_SIZE $GOCOMM_RESTARTS $GOCOMM_INTERFACE $KEPT; [ "$GOCOMM_ADDRESS" != outer ]`).
		with("GOCOMM_ADDRESS=outer", "GOCOMM_RANK=x", "GOCOMM_SIZE=9", "GOCOMM_RESTARTS=5", "GOCOMM_INTERFACE= ", "KEPT=yes")
	require.Zero(t, s.run())
	assert.ElementsMatch(t, []string{"[0] 0/2 0 lo yes", "[1] 1/2 0 lo yes"}, s.stdout.lines())

	s = shell(t, "-n 1", `echo $GOCOMM_INTERFACE`).with("GOCOMM_INTERFACE=127.0.0.1")
	require.Zero(t, s.run())
	assert.Equal(t, "[0] 127.0.0.1\n", s.stdout.String())
}

func TestTicketIsOnNoCommandLine(t *testing.T) {
	t.Parallel()
	s := shell(t, "-n 1", `echo "$GOCOMM_ADDRESS"; exec sleep 600`).start().expect(1, "\n")
	ticket := strings.TrimPrefix(s.stdout.lines()[0], "[0] ")
	require.NotEmpty(t, ticket)
	require.NotEmpty(t, s.processes())
	for _, p := range s.processes() {
		args, _ := proc.Args(p.PID)
		assert.NotContains(t, strings.Join(args, " "), ticket)
	}
}

func TestArgumentsAreTheProgramsOwn(t *testing.T) {
	t.Parallel()
	s := gocomm(t, "run", "-n", "1", "printf", "%s|", "-n", "--help", "", "a b", "\xff")
	require.Zero(t, s.run())
	assert.Equal(t, "[0] -n|--help||a b|\xff|\n", s.stdout.String())
}

func TestRanksGetTheUsersDescriptorsAndNoOthers(t *testing.T) {
	t.Parallel()
	const script = `echo through >&3; ls /proc/$$/fd`
	s := shell(t, "-n 1", script)
	file, err := os.Create(filepath.Join(s.Dir, "extra"))
	require.NoError(t, err)
	s.ExtraFiles = []*os.File{file}
	require.Zero(t, s.run())
	alone := exec.Command("sh", "-c", script)
	alone.ExtraFiles = s.ExtraFiles
	want, err := alone.Output()
	require.NoError(t, err)
	require.NoError(t, file.Close())
	text, err := os.ReadFile(file.Name())
	require.NoError(t, err)
	assert.Equal(t, "through\nthrough\n", string(text))
	assert.Equal(t, string(want), strings.ReplaceAll(s.stdout.String(), "[0] ", ""))
}

func TestManyRanks(t *testing.T) {
	t.Parallel()
	s := gocomm(t, "run", "-n", "250", "printenv", "GOCOMM_RANK")
	require.Zero(t, s.run())
	var want []string
	for rank := range 250 {
		want = append(want, fmt.Sprintf("[%d] %[1]d", rank))
	}
	assert.ElementsMatch(t, want, s.stdout.lines())
}

func TestNumbersAreDecimal(t *testing.T) {
	t.Parallel()
	s := gocomm(t, "run", "--ranks", "010", "--max-restarts", " 09", "printenv", "GOCOMM_SIZE")
	require.Zero(t, s.run())
	assert.Contains(t, s.stdout.lines(), "[9] 10")
}

func TestProgramThatCannotStart(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		program, text string
		mode          os.FileMode
		status        int
		message       string
	}{
		{"no-such-program", "", 0o700, 127, `cannot run "no-such-program"`},
		{"./missing\x1b", "", 0o700, 127, `"./missing\x1b": no such file`},
		{"some-program", "#!/bin/sh\n", 0o700, 127, `did you mean "./some-program"?`},
		{"./some-program", "#!/bin/sh\n", 0o600, 126, "permission denied"},
		{"./some-program", "echo\n", 0o700, 126, "needs a #! line"},
		{"./some-program", "#!/no/such/shell\n", 0o700, 127, "interpreter is missing"},
		{"/", "", 0o700, 126, "is a directory"},
	} {
		for _, mode := range []string{"--grace=30s", "--keep-going", "--max-restarts=3"} {
			s := gocomm(t, "run", "-n", "3", mode, "--", c.program)
			// A shell writes the file: a descriptor of ours could be in a forked child at the exec.
			write := shell(t, "-n 1", fmt.Sprintf(`printf %%s "$TEXT" >some-program; chmod %o some-program`, c.mode)).with("TEXT=" + c.text)
			write.Dir = s.Dir
			require.Zero(t, write.run())
			assert.Equal(t, c.status, s.run(), c.message)
			assert.Contains(t, s.stderr.String(), c.message)
			assert.Len(t, s.stderr.lines(), 1)
		}
	}
}

func TestBadCommandLines(t *testing.T) {
	t.Parallel()
	for line, message := range map[string]string{
		"run true":                        "how many ranks",
		"run -n 2":                        "which program",
		"run -n 0 true":                   "from 1 to 4096",
		"run -n 1000000 true":             "from 1 to 4096",
		"run -n two true":                 `"two"`,
		"run -n 1 --grace soon true":      "expected a duration",
		"run -n 1 --grace -1 true":        "length of time",
		"run -n 1 --max-restarts -1 true": "0 or more",
		"-v":                              "unknown shorthand flag",
		"rnu":                             "Did you mean",
		"status --pid 0":                  "1 or more",
		"bench --calls gossip":            "choose from send, allreduce",
		"bench --sizes 1TiB":              "not a size",
		"bench -n 1":                      "at least 2 ranks",
		"bench -n 64 --calls alltoall --sizes 1GiB": "above the limit",
	} {
		s := gocomm(t, strings.Fields(line)...)
		assert.Equal(t, usageStatus, s.run(), line)
		assert.Contains(t, s.stderr.String(), message)
		assert.Empty(t, s.stdout.String())
	}
}

func TestBadSettingStartsNothing(t *testing.T) {
	t.Parallel()
	s := shell(t, "-n 2", "echo started").with("GOCOMM_PORTS=many")
	assert.Equal(t, 1, s.run())
	assert.Contains(t, s.stderr.String(), "GOCOMM_PORTS")
	assert.Empty(t, s.stdout.String())
}

func TestVersion(t *testing.T) {
	t.Parallel()
	for _, arg := range []string{"version", "--version"} {
		s := gocomm(t, arg)
		require.Zero(t, s.run())
		assert.Equal(t, "gocomm "+tooling.Version+"\n", s.stdout.String())
	}
}
