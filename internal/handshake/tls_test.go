package handshake

import (
	"bytes"
	"crypto/tls"
	"io"
	"net"
	"testing"

	"github.com/stretchr/testify/require"

	"gocomm/internal/seal"
	"gocomm/internal/status"
	"gocomm/internal/ticket"
)

func acceptInto(found *outcome) func(net.Conn) {
	return func(conn net.Conn) { _, found.peer, found.purpose, found.err = AcceptTLS(conn, &credentials, listener) }
}

func dialTLS(conn io.ReadWriter, c ticket.Credentials) error {
	_, err := DialTLS(conn, &c, dialer, Data, 2)
	return err
}

func TestTLSHidesTheGreetingsAndCannotBeReplayed(t *testing.T) {
	var said, heard bytes.Buffer
	var found outcome
	talk(t, func(conn net.Conn) {
		require.NoError(t, dialTLS(recorder{io.TeeReader(conn, &heard), io.MultiWriter(conn, &said)}, credentials))
	}, acceptInto(&found))
	require.Equal(t, outcome{dialer, Data, nil}, found)
	for _, plain := range []string{magic, string(credentials.Job[:]), string(credentials.Key[:8])} {
		require.NotContains(t, said.String()+heard.String(), plain)
	}

	talk(t, func(conn net.Conn) {
		_, _ = conn.Write(said.Bytes())
		_, _ = io.Copy(io.Discard, conn)
	}, acceptInto(&found))
	require.Error(t, found.err)
	require.Error(t, dialTLS(recorder{&heard, io.Discard}, credentials))
}

func TestTLSWithAnotherSecretIsDenied(t *testing.T) {
	wrong := credentials
	wrong.Key[0]++
	var found outcome
	talk(t, func(conn net.Conn) { require.ErrorContains(t, dialTLS(conn, wrong), "different secrets") }, acceptInto(&found))
	require.ErrorIs(t, found.err, status.Denied)
}

func TestARelayThatOpensTLSPassesNeitherProof(t *testing.T) {
	var found outcome
	var relayed bytes.Buffer
	talk(t, func(conn net.Conn) {
		require.ErrorContains(t, dialTLS(conn, credentials), "different secrets")
	}, func(near net.Conn) {
		talk(t, func(far net.Conn) {
			in, inErr := seal.Server(near)
			out, outErr := seal.Client(far)
			if inErr != nil || outErr != nil {
				return
			}
			done := make(chan struct{})
			go func() {
				defer close(done)
				_, _ = io.Copy(out.Over(far), in.Over(near))
			}()
			_, _ = io.Copy(io.MultiWriter(in.Over(near), &relayed), out.Over(far))
			<-done
		}, acceptInto(&found))
	})
	require.ErrorIs(t, found.err, status.Denied)
	// It saw the listener's greeting and a refusal, but no proof to guess against.
	require.Equal(t, make([]byte, 33), relayed.Bytes()[greetingSize:])
}

func TestSidesThatDisagreeOnTLSBothSaySo(t *testing.T) {
	var found outcome
	talk(t, func(conn net.Conn) { require.Equal(t, ErrTLSThere, Dial(conn, &credentials, dialer, Data, 2)) }, acceptInto(&found))
	require.Equal(t, ErrTLSHere, found.err)
	found = meet(t, func(conn net.Conn) { require.Equal(t, ErrTLSHere, dialTLS(conn, credentials)) })
	require.Equal(t, ErrTLSThere, found.err)
}

func TestOnlyTLS13IsSpoken(t *testing.T) {
	for version, wanted := range map[uint16]bool{tls.VersionTLS12: false, tls.VersionTLS13: true} {
		var found outcome
		talk(t, func(conn net.Conn) {
			err := tls.Client(conn, &tls.Config{InsecureSkipVerify: true, MaxVersion: version}).Handshake()
			require.Equal(t, wanted, err == nil, err)
		}, acceptInto(&found))
		require.Error(t, found.err) // TLS alone admits nobody.
	}
}

func TestAStrangersTLSHandshakeIsCutShort(t *testing.T) {
	// One record after another of a ClientHello that claims 64,000 bytes.
	endless := bytes.NewBufferString("\x16\x03\x01\x00\x04\x01\x00\xfa\x00")
	for range 1000 {
		endless.WriteString("\x16\x03\x01\x00\x40" + string(make([]byte, 64)))
	}
	size := endless.Len()
	_, _, _, err := AcceptTLS(recorder{endless, io.Discard}, &credentials, listener)
	require.Error(t, err)
	require.LessOrEqual(t, size-endless.Len(), 16<<10)
}
