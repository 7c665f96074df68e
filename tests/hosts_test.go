package tests

import (
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// needNamespaces skips a test that cannot make them, except in CI.
func needNamespaces(t *testing.T) {
	t.Helper()
	output, err := exec.Command("unshare", "--net", "--mount", "sh", "-c", "ip link && ss && nft list ruleset").CombinedOutput()
	if err == nil {
		return
	}
	why := fmt.Sprintf("this test needs root, iproute2 and nftables (%v: %s)", err, strings.TrimSpace(string(output)))
	if os.Getenv("CI") == "true" {
		t.Fatal(why)
	}
	t.Skip(why)
}

// host is a network namespace that lasts as long as its test.
type host struct {
	t             *testing.T
	name, address string
}

func execute(t *testing.T, input string, words ...string) string {
	t.Helper()
	cmd := exec.Command(words[0], words[1:]...)
	cmd.Stdin = strings.NewReader(input)
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%v %s: %s", words, input, output)
	return string(output)
}

func newHost(t *testing.T) *host {
	h := &host{t: t, name: fmt.Sprintf("gocomm-test-%d-%08x", os.Getpid(), rand.Uint32())}
	execute(t, "", "ip", "netns", "add", h.name)
	t.Cleanup(func() { execute(t, "", "ip", "netns", "delete", h.name) })
	return h
}

// newHosts joins hosts by a bridge, which is in a namespace of its own. No link leads anywhere else.
func newHosts(t *testing.T, count int) (hosts []*host) {
	hub := newHost(t)
	hub.ip("link add name hub type bridge\nlink set dev hub up")
	for i := range count {
		h := newHost(t)
		h.address = fmt.Sprintf("192.0.2.%d", i+1)
		hub.ip("link add name port%d type veth peer name eth0 netns %s\nlink set dev port%[1]d master hub up", i, h.name)
		h.ip("address add %s/24 dev eth0\nlink set dev eth0 up\nlink set dev lo up", h.address)
		h.nft("add table ip faults\nadd chain ip faults arriving { type filter hook input priority 0; }")
		hosts = append(hosts, h)
	}
	return hosts
}

func (h *host) place() place { return place{wrapper: []string{"ip", "netns", "exec", h.name}} }

func (h *host) run(input string, words ...string) string {
	return execute(h.t, input+"\n", append(h.place().wrapper, words...)...)
}

func (h *host) ip(format string, arguments ...any) {
	h.run(fmt.Sprintf(format, arguments...), "ip", "-batch", "-")
}

func (h *host) nft(script string) { h.run(script, "nft", "-f", "-") }

// filter adds a rule for what arrives. A sender is not told of a drop, as it would be on its way out.
func (h *host) filter(format string, arguments ...any) {
	h.nft("add rule ip faults arriving " + fmt.Sprintf(format, arguments...))
}

func (h *host) heal() { h.nft("flush chain ip faults arriving") }

// deafen drops all that the speakers send to the listeners.
func deafen(listeners, speakers []*host) {
	var addresses []string
	for _, h := range speakers {
		addresses = append(addresses, h.address)
	}
	for _, h := range listeners {
		h.filter("ip saddr { %s } drop", strings.Join(addresses, ", "))
	}
}

func partition(these, those []*host) {
	deafen(these, those)
	deafen(those, these)
}

var connectionPattern = regexp.MustCompile(`:(\d+) +\S+:(\d+) .*bytes_received:(\d+)`)

// busiestConnection returns the ports of the connection that has brought the most from another host.
func (h *host) busiestConnection(other *host) (local, remote string) {
	most := 0
	listing := h.run("", "ss", "--tcp", "--info", "--numeric", "--oneline", "dst", other.address)
	for _, match := range connectionPattern.FindAllStringSubmatch(listing, -1) {
		if received, _ := strconv.Atoi(match[3]); received > most {
			most, local, remote = received, match[1], match[2]
		}
	}
	require.Greater(h.t, most, 1<<20, "no connection has carried the data:\n%s", listing)
	return local, remote
}
