// Package ticket owns the one string that lets a process reach a job: its
// addresses, its id and its secret. It does no I/O.
package ticket

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"net"
	"strings"
	"unicode"
)

// A ticket is "gocomm1-" and then, in unpadded URL-safe base64: the job id, the
// key, the addresses joined by commas, and a CRC-32 of those. The digit is the
// format version. A job without a secret has "gocomm1-open-" instead, which
// lets a program see that any local user may be in it.
const (
	family     = "gocomm"
	prefix     = family + "1-"
	openPrefix = prefix + "open-"
	maxLength  = 16 << 10
)

// Credentials tell the members of a job from everyone else.
type Credentials struct {
	Job [16]byte
	Key [32]byte
}

// NewCredentials draws the credentials of a new job.
func NewCredentials() Credentials {
	var c Credentials
	_, _ = rand.Read(c.Job[:]) // Read never fails.
	_, _ = rand.Read(c.Key[:])
	c.Job[0] &= 0x7f // so that the base64 can never begin with "open-"
	return c
}

// FromSecret gives the credentials of a job that meets at HOST:PORT.
func FromSecret(secret string) Credentials {
	return Credentials{Key: sha256.Sum256([]byte("gocomm secret\x00" + secret))}
}

// Open reports whether the job has no secret.
func (c Credentials) Open() bool { return c == FromSecret("") }

// String keeps the key out of anything that is formatted.
func (Credentials) String() string { return "[credentials]" }

// Ticket is all that a joiner needs.
type Ticket struct {
	Credentials Credentials
	Addresses   []string // HOST:PORT, best first
}

// Encode writes the ticket out.
func (t Ticket) Encode() string {
	body := append(t.Credentials.Job[:], t.Credentials.Key[:]...)
	body = append(body, strings.Join(t.Addresses, ",")...)
	body = binary.LittleEndian.AppendUint32(body, crc32.ChecksumIEEE(body))
	if t.Credentials.Open() {
		return openPrefix + base64.RawURLEncoding.EncodeToString(body)
	}
	return prefix + base64.RawURLEncoding.EncodeToString(body)
}

// Resembles reports whether text is meant as a ticket, not as HOST:PORT.
func Resembles(text string) bool {
	return strings.HasPrefix(text, family) && !strings.Contains(text, ":")
}

// Parse reads a ticket, which may have been wrapped over lines. Its errors never quote it.
func Parse(text string) (Ticket, error) {
	damaged := errors.New("the ticket is damaged or cut short; copy all of it")
	if len(text) > maxLength {
		return Ticket{}, damaged
	}
	text = strings.Join(strings.FieldsFunc(text, unicode.IsSpace), "")
	encoded, open := strings.CutPrefix(text, openPrefix)
	if !open {
		var known bool
		if encoded, known = strings.CutPrefix(text, prefix); !known {
			return Ticket{}, errors.New("the ticket is not of format 1, the only one that this version of gocomm reads")
		}
	}
	var t Ticket
	body, err := base64.RawURLEncoding.DecodeString(encoded)
	end := len(body) - crc32.Size
	if err != nil || end <= len(t.Credentials.Job)+len(t.Credentials.Key) ||
		crc32.ChecksumIEEE(body[:end]) != binary.LittleEndian.Uint32(body[end:]) {
		return Ticket{}, damaged
	}
	n := copy(t.Credentials.Job[:], body)
	n += copy(t.Credentials.Key[:], body[n:])
	t.Addresses = strings.Split(string(body[n:end]), ",")
	for _, address := range t.Addresses {
		if _, _, err := net.SplitHostPort(address); err != nil {
			return Ticket{}, damaged
		}
	}
	if open != t.Credentials.Open() {
		return Ticket{}, damaged
	}
	return t, nil
}
