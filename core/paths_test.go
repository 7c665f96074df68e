package core_test

import (
	"bytes"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"gocomm/core"
	"gocomm/internal/cuda/cudatest"
	"gocomm/internal/link"
	"gocomm/internal/settings"
	"gocomm/internal/variant"
	"gocomm/transport/ucx"
)

// large is more than any path has under way at once.
const large = 80 << 20

// sendLarge is a child's. In steps, it stops after each turn of its engine, until SIGUSR1,
// and sends until that fails: a turn that the machine holds up can move all that is left.
func sendLarge(c *core.Comm, inSteps bool) error {
	released := make(chan os.Signal, 1)
	signal.Notify(released, syscall.SIGUSR1)
	stop := func() bool {
		if !inSteps || len(released) > 0 {
			return false
		}
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		_ = syscall.Tgkill(os.Getpid(), syscall.Gettid(), syscall.SIGSTOP) // This thread stops at once.
		return true
	}
	for message := pattern(large, 1); ; stop() {
		request, err := variant.Begin(ctx, c, core.Send(message, 0, 0))
		if err != nil {
			return err
		}
		for stepping := inSteps; stepping; {
			stepping = !request.Ready(0) && stop()
		}
		err = wait(request)
		if variant.Memory != "" {
			cudatest.Device(c.Rank()).Sync() // Whatever UCX has queued happens now.
		}
		if err != nil || !inSteps {
			return err
		}
	}
}

// release lets a child that sends in steps run on, and returns its answer.
func (c *child) release(t *testing.T) string {
	require.NoError(t, c.cmd.Process.Signal(syscall.SIGUSR1))
	answer := make(chan string)
	go func() { answer <- c.answer() }()
	for {
		c.wake(t)
		select {
		case text := <-answer:
			return text
		case <-time.After(10 * time.Millisecond):
		}
	}
}

// Without this, a variant could pass on a path that it was not meant to test.
func TestLargeMessagesTakeThePathOfTheVariant(t *testing.T) {
	if variant.UCX != "" {
		library, err := ucx.Probe(&settings.Settings{UCXLibrary: os.Getenv("GOCOMM_UCX_LIBRARY")}, link.Reach{Local: true})
		require.NoError(t, err)
		require.True(t, strings.HasPrefix(library.Version, variant.UCX), "%s is UCX %s", library.Path, library.Version)
	}
	if variant.Memory != "device" || cudatest.Real() || variant.Module == "" && variant.UCX != "" {
		return
	}
	for _, transport := range transports {
		m := startMixedJob(t, 2, transport, patience)
		before := m.copies(t)
		got := make([]byte, large)
		request := start(t, m.job[0], core.Recv(got, 1, 0))
		require.False(t, request.Ready(time.Millisecond)) // A message that comes early goes to host memory.
		m.child.tell("send-large")
		require.NoError(t, wait(request))
		require.True(t, bytes.Equal(got, pattern(large, 1)))
		require.Equal(t, "<nil>", m.child.answer())
		after := m.copies(t)
		// cuda_copy takes each byte to the host and back.
		want := map[string][2]int{"cuda_ipc": {large, 0}, "cuda_copy": {0, 2 * large}}[variant.Module]
		require.Equal(t, want, [2]int{after[0] - before[0], after[1] - before[1]})
	}
}

// copies counts the bytes that UCX's cuda_ipc and cuda_copy have moved.
func (c *child) copies(t *testing.T) (ipc, copied int) {
	c.tell("count-copies")
	_, err := fmt.Sscan(c.answer(), &ipc, &copied)
	require.NoError(t, err)
	return ipc, copied
}

func (m mixedJob) copies(t *testing.T) [2]int {
	ipc, copied := m.child.copies(t)
	return [2]int{ipc + cudatest.Count("cuda_ipc"), copied + cudatest.Count("cuda_copy")}
}

// watched is a receive buffer that a test can look at during the call.
type watched struct {
	bytes []byte
	gpu   *cudatest.GPU
}

func newWatched(t *testing.T) watched {
	if variant.Memory != "" {
		w := watched{cudatest.Device(0).Alloc(large), cudatest.Device(0)}
		t.Cleanup(func() { w.gpu.Free(w.bytes) })
		return w
	}
	// The race detector does not see mapped memory.
	mapped, err := unix.Mmap(-1, 0, large, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(t, err)
	t.Cleanup(func() { _ = unix.Munmap(mapped) })
	return watched{bytes: mapped}
}

func (w watched) fill(with []byte) {
	if w.gpu == nil {
		copy(w.bytes, with)
	} else {
		w.gpu.Copy(w.bytes, with)
	}
}

func (w watched) has(offset int, want []byte) bool {
	if w.gpu == nil {
		return bytes.Equal(w.bytes[offset:][:len(want)], want)
	}
	return w.gpu.Equal(w.bytes[offset:], want)
}

func TestAfterAnErrorASenderThatWakesWritesNothing(t *testing.T) {
	sent, mine := pattern(large, 1), pattern(large, 2)
	for _, transport := range transports {
		for end, failureTimeout := range map[core.Status]time.Duration{core.ErrPeerUnavailable: 3 * time.Second, core.ErrCancelled: patience} {
			t.Run(fmt.Sprint(transport, "/", end), func(t *testing.T) {
				buffer, m := newWatched(t), startMixedJob(t, 3, transport, failureTimeout)
				var err error
				// Go on until the sender is caught in the middle of a message.
				for next := func() { m.child.tell("send-in-steps") }; err == nil; next = func() { m.child.wake(t) } {
					buffer.fill(mine)
					var request core.Request
					request, err = m.job[0].Start(ctx, core.Recv(buffer.bytes, 2, 0))
					require.NoError(t, err)
					request.Ready(time.Millisecond) // A message that comes early goes to host memory.
					next()
					// The last steps put more under way, which the receiver may not have time to take.
					for more := 2; ; m.child.wake(t) {
						m.child.awaitStop(t)
						if buffer.has(1<<20, sent[1<<20:][:64]) {
							more--
						}
						if more == 0 || request.Ready(time.Millisecond) {
							break
						}
					}
					if end == core.ErrCancelled {
						request.Cancel()
					}
					_, err = request.Wait()
				}
				requireError(t, err, end, anyRank)
				buffer.fill(mine)

				require.NotEqual(t, "<nil>", m.child.release(t))
				m.child.kill()
				m.reform(t, 2).requireWorks(t)
				if buffer.gpu != nil {
					buffer.gpu.Sync()
				}
				require.True(t, buffer.has(0, mine))
			})
		}
	}
}
