package tests

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"gocomm/core"
)

func TestWithTLSNoClearTextLeavesAHost(t *testing.T) {
	meeting(t, 2, func(j *job, hosts []*host) {
		j.env = []string{"GOCOMM_TLS=1", "GOCOMM_TRANSPORTS=shm,tcp,ucx"}
		for _, h := range hosts {
			// A connection without TLS opens with "GOCOMM", right behind a TCP header of 32 bytes.
			h.filter("meta l4proto tcp @th,256,48 0x474f434f4d4d counter comment clear")
			h.filter("meta l4proto tcp @th,256,16 0x1603 counter comment sealed")
		}
		ranks := j.start(hosts[0].place(), hosts[0].place(), hosts[0].place(), hosts[1].place())
		require.Equal(t, []string{"shm", "tcp"}, []string{ranks[0].view[1].Transport, ranks[0].view[2].Transport})
		j.all(ranks, "call alltoall 200001", "steps 30", "reform", "steps 30")
		for i, h := range hosts {
			rules := h.run("", "nft", "list", "ruleset")
			require.Contains(t, rules, `packets 0 bytes 0 comment "clear"`)
			require.NotContains(t, rules, `packets 0 bytes 0 comment "sealed"`)
			// One for each rank and for the rendezvous, and none of UCX's.
			require.Len(t, h.listening(), []int{3, 1}[i])
		}
		j.all(ranks, "finalize")
	})
}

func TestWithTLSRanksThatAllowOnlyUCXAreRefused(t *testing.T) {
	meeting(t, 2, func(j *job, hosts []*host) {
		j.env = []string{"GOCOMM_TLS=1", "GOCOMM_TRANSPORTS=ucx", "GOCOMM_UCX_LIBRARY=" + os.Getenv("GOCOMM_UCX_LIBRARY")}
		alone := j.spawn(hosts[0].place())
		alone.tell("init")
		if err := j.answers(alone)[0].Err; err != nil && os.Getenv("CI") != "true" {
			t.Skip(err)
		}
		j.meetAt(hosts[0].place(), 2)
		ranks := []*process{j.spawnRank(hosts[0].place(), 0), j.spawnRank(hosts[1].place(), 1)}
		tell(ranks, "init")
		j.ticket = j.all([]*process{alone}, "ticket")
		ranks = append(ranks, j.spawnRank(hosts[1].place(), -1)) // a joiner
		ranks[2].tell("init")
		for _, p := range ranks {
			j.refused(p, core.ErrUnsupported, "GOCOMM_TLS rules out UCX between hosts")
		}
	})
}
