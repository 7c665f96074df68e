package wire

import (
	"bytes"
	"encoding/binary"
	"io"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"gocomm/internal/status"
)

func TestMalformedFramesAreNamed(t *testing.T) {
	pieces := MustEncode(&Envelope{Id: 7, Bulk: []byte("bulk")})
	frame := bytes.Join(pieces[:], nil)
	var message Envelope
	require.NoError(t, Read(bytes.NewReader(frame), &message))
	require.Equal(t, []any{uint64(7), "bulk"}, []any{message.GetId(), string(message.GetBulk())})
	require.ErrorIs(t, Read(bytes.NewReader(frame[:len(frame)-1]), &message), io.ErrUnexpectedEOF)
	require.ErrorContains(t, Read(bytes.NewBufferString("\xff\xff\xff\xff\xff\xff\xff\xff"), &message), "over the limit")
	require.ErrorContains(t, Read(bytes.NewBufferString("\x01\x00\x00\x00\x00\x00\x00\x00\xff"), &message), "malformed control frame")
}

func TestAPeersFailureNeverReadsAsSuccess(t *testing.T) {
	for _, code := range []uint32{0, 1000} {
		require.Equal(t, &status.Error{Code: status.Internal, Message: `a\nb`}, (&Failure{Status: code, Text: "a\nb"}).Err())
	}
}

func TestALargeFrameGetsItsMemoryAsItsBytesCome(t *testing.T) {
	bulk := bytes.Repeat([]byte("0123456"), onTrust/7+1000)
	var stream bytes.Buffer
	require.NoError(t, Write(&stream, &Envelope{Bulk: bulk}))
	var message Envelope
	require.NoError(t, Read(&stream, &message))
	require.True(t, bytes.Equal(bulk, message.GetBulk()))

	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	require.Error(t, Read(bytes.NewReader(binary.LittleEndian.AppendUint64(nil, MaxFrame)), &message))
	runtime.ReadMemStats(&after)
	require.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(2*onTrust))
}
