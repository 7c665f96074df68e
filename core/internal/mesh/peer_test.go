package mesh

import (
	"testing"

	"github.com/stretchr/testify/require"
)

// It would be closed with the peer, and a farewell on it would never be read.
func TestAPeerThatIsAboutToBeReportedDownTakesNoConnection(t *testing.T) {
	m, _, conn, _ := withRawPeer(t, "off")

	read := newPeer(m, 1)
	require.True(t, read.add(conn))
	require.False(t, read.giveUp(), "the other side's dial worked")
	require.True(t, read.retire())
	require.False(t, read.add(conn))

	unreached := newPeer(m, 2)
	require.True(t, unreached.giveUp())
	require.False(t, unreached.add(conn))
}
