package ticket

import (
	"encoding/base64"
	"encoding/binary"
	"hash/crc32"
	"testing"

	"github.com/stretchr/testify/require"
)

// FuzzParse takes its input as a ticket, and as the body of one whose checksum is right.
func FuzzParse(f *testing.F) {
	for _, credentials := range []Credentials{{Key: [32]byte{1}}, FromSecret("")} {
		f.Add(Ticket{credentials, []string{"node-a:9000", "[::1]:1"}}.Encode())
		f.Add(string(credentials.Job[:]) + string(credentials.Key[:]) + "node-a:9000,[::1]:1")
	}
	f.Add("gocomm2-AAAA")
	f.Fuzz(func(t *testing.T, input string) {
		body := base64.RawURLEncoding.EncodeToString(binary.LittleEndian.AppendUint32([]byte(input), crc32.ChecksumIEEE([]byte(input))))
		for _, text := range []string{input, prefix + body, openPrefix + body} {
			parsed, err := Parse(text)
			if err != nil {
				require.Regexp(t, `^the ticket is (damaged|not of format 1)[a-z ,;]*$`, err.Error())
				continue
			}
			require.NotEmpty(t, parsed.Addresses)
			again, err := Parse(parsed.Encode())
			require.NoError(t, err)
			require.Equal(t, parsed, again)
			require.Equal(t, "at gocomm1-[hidden].", Hide("at "+parsed.Encode()+"."))
		}
	})
}
