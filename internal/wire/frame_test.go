package wire

import (
	"bytes"
	"io"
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
