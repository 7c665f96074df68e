package wire

import (
	"bytes"
	"io"
	"testing"

	"github.com/stretchr/testify/require"

	"gocomm/internal/status"
)

func TestMalformedFramesAreNamed(t *testing.T) {
	frame := MustEncode(&Envelope{Id: 7})
	var message Envelope
	require.NoError(t, Read(bytes.NewReader(frame), &message))
	require.EqualValues(t, 7, message.GetId())
	require.ErrorIs(t, Read(bytes.NewReader(frame[:len(frame)-1]), &message), io.ErrUnexpectedEOF)
	require.ErrorContains(t, Read(bytes.NewBufferString("\xff\xff\xff\xff"), &message), "over the limit")
	require.ErrorContains(t, Read(bytes.NewBufferString("\x01\x00\x00\x00\xff"), &message), "malformed control frame")
}

func TestAPeersFailureNeverReadsAsSuccess(t *testing.T) {
	for _, code := range []uint32{0, 1000} {
		require.Equal(t, &status.Error{Code: status.Internal, Message: `a\nb`}, (&Failure{Status: code, Text: "a\nb"}).Err())
	}
}
