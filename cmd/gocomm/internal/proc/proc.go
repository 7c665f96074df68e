// Package proc reads the process table from /proc. It knows nothing of jobs,
// and sends no signals.
package proc

import (
	"bytes"
	"fmt"
	"os"
	"strconv"
	"strings"
	"syscall"
)

// Process is one row of the table.
type Process struct {
	PID, Parent, Group, Session int
	Name                        string
	State                       byte // 'T' is stopped, 'Z' has ended
}

// Read describes one process.
func Read(pid int) (Process, error) {
	stat, err := os.ReadFile(path(pid, "stat"))
	if err != nil {
		return Process{}, err
	}
	// The name may hold anything, parentheses too.
	open, end := bytes.IndexByte(stat, '('), bytes.LastIndexByte(stat, ')')
	if open < 0 || end < open {
		return Process{}, fmt.Errorf("%s has no process name", path(pid, "stat"))
	}
	p := Process{PID: pid, Name: string(stat[open+1 : end])}
	_, err = fmt.Sscanf(string(stat[end+1:]), " %c %d %d %d", &p.State, &p.Parent, &p.Group, &p.Session)
	return p, err
}

// All lists the processes that are visible now.
func All() []Process {
	entries, _ := os.ReadDir("/proc") // What was read before an error is still true.
	var all []Process
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			if p, err := Read(pid); err == nil {
				all = append(all, p)
			}
		}
	}
	return all
}

// Children picks the children of a process from a table.
func Children(table []Process, parent int) []Process {
	var children []Process
	for _, p := range table {
		if p.Parent == parent {
			children = append(children, p)
		}
	}
	return children
}

// Environ is the environment that a process started with. Only its user may read it.
func Environ(pid int) ([]string, error) { return readList(pid, "environ") }

// Args is the command line of a process.
func Args(pid int) ([]string, error) { return readList(pid, "cmdline") }

// Mine reports whether a process runs as the caller's user.
func Mine(pid int) bool {
	var stat syscall.Stat_t
	return syscall.Stat(path(pid, ""), &stat) == nil && int(stat.Uid) == os.Geteuid()
}

func readList(pid int, file string) ([]string, error) {
	text, err := os.ReadFile(path(pid, file))
	if err != nil || len(text) == 0 {
		return nil, err
	}
	return strings.Split(strings.TrimSuffix(string(text), "\x00"), "\x00"), nil
}

func path(pid int, file string) string { return "/proc/" + strconv.Itoa(pid) + "/" + file }
