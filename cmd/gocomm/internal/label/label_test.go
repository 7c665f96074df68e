package label

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func fileSink(t *testing.T) (*Sink, func() string) {
	file, err := os.Create(filepath.Join(t.TempDir(), "out"))
	require.NoError(t, err)
	t.Cleanup(func() { _ = file.Close() })
	sink, _ := Sinks(int(file.Fd()), int(file.Fd()), func(err error) { t.Error(err) })
	return sink, func() string {
		text, _ := os.ReadFile(file.Name())
		return string(text)
	}
}

// feed opens a stream and writes to it, but does not close it.
func feed(t *testing.T, sink *Sink, text string) (*Stream, *os.File) {
	stream, fd, err := sink.Open("[0] ")
	require.NoError(t, err)
	pipe := os.NewFile(uintptr(fd), "pipe")
	t.Cleanup(func() { _ = pipe.Close() })
	_, err = pipe.WriteString(text)
	require.NoError(t, err)
	return stream, pipe
}

func finish(t *testing.T, stream *Stream) {
	stream.Finish()
	select {
	case <-stream.Done():
	case <-time.After(time.Minute):
		t.Fatal("the stream did not end")
	}
}

func TestLongestWholeLine(t *testing.T) {
	sink, written := fileSink(t)
	line := strings.Repeat("x", maxLine)
	stream, _ := feed(t, sink, line)
	sink.Println("other")
	finish(t, stream)
	assert.True(t, written() == "other\n[0] "+line+"\n")
}

func TestLongerLineIsLabelledAgainWhereAnotherCutsIn(t *testing.T) {
	sink, written := fileSink(t)
	line := strings.Repeat("x", maxLine+1)
	stream, pipe := feed(t, sink, line)
	require.Eventually(t, func() bool { return written() != "" }, time.Minute, time.Millisecond)
	sink.Println("other")
	_, err := pipe.WriteString("rest\nnext")
	require.NoError(t, err)
	finish(t, stream)
	assert.Equal(t, "[0] LONG\nother\n[0] rest\n[0] next\n", strings.Replace(written(), line, "LONG", 1))
}
