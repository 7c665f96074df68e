package tcp

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestCheckingALinkAllocatesNothing(t *testing.T) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	require.NoError(t, err)
	l := New(fd, time.Minute, nil)
	defer l.Close()
	require.Zero(t, testing.AllocsPerRun(100, l.Check))
	require.NoError(t, l.Err())
}
