// Package wire owns the control protocol's messages, and their framing on a
// connection that has passed the handshake. It knows nothing of what they mean.
package wire

import (
	"encoding/binary"
	"fmt"
	"io"

	"google.golang.org/protobuf/proto"
)

// MaxFrame is the most bytes in one control message.
const MaxFrame = 32 << 20

const prefixSize = 4

// MustEncode makes a frame: a little-endian 32-bit length, then the message. It
// panics on one that is too large or holds bad UTF-8: senders bound and clean theirs.
func MustEncode(message proto.Message) []byte {
	size := proto.Size(message)
	if size > MaxFrame {
		panic(fmt.Sprintf("a control message of %d bytes is over the limit of %d", size, MaxFrame))
	}
	frame := binary.LittleEndian.AppendUint32(make([]byte, 0, prefixSize+size), uint32(size))
	frame, err := proto.MarshalOptions{UseCachedSize: true}.MarshalAppend(frame, message)
	if err != nil {
		panic(err)
	}
	return frame
}

// Write sends one frame.
func Write(w io.Writer, message proto.Message) error {
	_, err := w.Write(MustEncode(message))
	return err
}

// Read receives one frame, and reads nothing past its end.
func Read(r io.Reader, message proto.Message) error {
	var prefix [prefixSize]byte
	if _, err := io.ReadFull(r, prefix[:]); err != nil {
		return err
	}
	size := binary.LittleEndian.Uint32(prefix[:])
	if size > MaxFrame {
		return fmt.Errorf("malformed control frame: %d bytes is over the limit of %d", size, MaxFrame)
	}
	body := make([]byte, size)
	if _, err := io.ReadFull(r, body); err != nil {
		return err
	}
	if err := proto.Unmarshal(body, message); err != nil {
		return fmt.Errorf("malformed control frame: %w", err)
	}
	return nil
}
