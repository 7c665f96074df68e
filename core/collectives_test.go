package core_test

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"

	"gocomm/core"
	"gocomm/core/internal/reduce"
)

var collectiveNames = []string{
	"broadcast", "reduce", "allreduce", "gather", "gatherv", "scatter", "scatterv", "allgather", "allgatherv",
	"reduce_scatter", "reduce_scatterv", "alltoall", "alltoallv",
}

// shape is one collective call, as every rank sees it.
type shape struct {
	name       string
	size, root int
	dtype      core.DType
	op         core.Op
	count      func(from, to int) int // for all but alltoallv, only to matters
}

func (s shape) counts(from int) (counts []int) {
	for to := range s.size {
		counts = append(counts, s.count(from, to))
	}
	return counts
}

func (s shape) call(rank int, send, recv []byte) core.Call {
	n, counts := s.count(0, 0), s.counts(rank)
	var recvCounts []int
	for from := range s.size {
		recvCounts = append(recvCounts, s.count(from, rank))
	}
	return map[string]core.Call{
		"broadcast":       core.Broadcast(recv, n, s.dtype, s.root),
		"reduce":          core.Reduce(send, recv, n, s.dtype, s.op, s.root),
		"allreduce":       core.Allreduce(send, recv, n, s.dtype, s.op),
		"gather":          core.Gather(send, recv, n, s.dtype, s.root),
		"gatherv":         core.Gatherv(send, recv, counts, s.dtype, s.root),
		"scatter":         core.Scatter(send, recv, n, s.dtype, s.root),
		"scatterv":        core.Scatterv(send, recv, counts, s.dtype, s.root),
		"allgather":       core.Allgather(send, recv, n, s.dtype),
		"allgatherv":      core.Allgatherv(send, recv, counts, s.dtype),
		"reduce_scatter":  core.ReduceScatter(send, recv, n, s.dtype, s.op),
		"reduce_scatterv": core.ReduceScatterv(send, recv, counts, s.dtype, s.op),
		"alltoall":        core.Alltoall(send, recv, n, s.dtype),
		"alltoallv":       core.Alltoallv(send, recv, counts, recvCounts, s.dtype),
		"barrier":         core.Barrier(),
		"split":           core.Split(0, 0),
	}[s.name]
}

// block is where the block for rank to lies in rank from's larger buffer.
func (s shape) block(from, to int) (start, end int) {
	for _, count := range s.counts(from)[:to] {
		start += count * s.dtype.Size()
	}
	return start, start + s.count(from, to)*s.dtype.Size()
}

func (s shape) family() string { return strings.TrimSuffix(s.name, "v") }

func (s shape) inputSize(rank int) int {
	switch s.family() {
	case "scatter", "reduce_scatter", "alltoall":
		_, end := s.block(rank, s.size-1)
		return end
	}
	return s.count(rank, rank) * s.dtype.Size()
}

// expected is the plain reference. It is nil where a rank gets nothing.
func (s shape) expected(rank int, inputs [][]byte) []byte {
	start, end := s.block(rank, rank)
	switch family := s.family(); {
	case family == "broadcast":
		return inputs[s.root]
	case family == "scatter":
		return inputs[s.root][start:end]
	case family == "reduce_scatter":
		return s.fold(inputs)[start:end]
	case family == "allreduce", family == "reduce" && rank == s.root:
		return s.fold(inputs)
	case family == "allgather", family == "gather" && rank == s.root:
		return slices.Concat(inputs...)
	case family == "alltoall":
		var blocks [][]byte
		for from, input := range inputs {
			start, end := s.block(from, rank)
			blocks = append(blocks, input[start:end])
		}
		return slices.Concat(blocks...)
	}
	return nil
}

// fold combines the inputs in rank order. Package reduce checks the kernels themselves.
func (s shape) fold(inputs [][]byte) []byte {
	result := bytes.Clone(inputs[0])
	at := func(b []byte) unsafe.Pointer { return unsafe.Pointer(unsafe.SliceData(b)) }
	for _, input := range inputs[1:] {
		reduce.For(s.dtype, s.op)(at(result), at(result), at(input), len(result))
	}
	if s.op == core.Avg {
		reduce.Divide(s.dtype, result, s.size)
	}
	return result
}

// input draws any integers, or floats among ±1 and 2, which combine exactly in every order.
func (s shape) input(random *rand.Rand, size int) []byte {
	floats := map[core.DType][]uint64{
		core.Float16:  {0x3c00, 0xbc00, 0x4000},
		core.BFloat16: {0x3f80, 0xbf80, 0x4000},
		core.Float32:  {0x3f800000, 0xbf800000, 0x40000000},
		core.Float64:  {math.Float64bits(1), math.Float64bits(-1), math.Float64bits(2)},
	}[s.dtype]
	b, filled := make([]byte, size), 0
	for range 1021 { // a prime, so that the repeats line up with no segment
		value := []uint64{random.Uint64()}
		if floats != nil {
			value[0] = floats[value[0]%3]
		}
		filled += copy(b[filled:], bytesOf(value)[:s.dtype.Size()])
	}
	for ; filled < size; filled *= 2 {
		copy(b[filled:], b[:filled])
	}
	return b
}

func randomShape(random *rand.Rand, name string, size int) shape {
	s := shape{name: name, size: size, root: random.IntN(size), dtype: core.DType(random.IntN(12))}
	for s.op = core.Op(random.IntN(8)); reduce.Check(s.dtype, s.op) != nil; {
		s.op = core.Op(random.IntN(8))
	}
	most := 1 << random.IntN(22) / s.dtype.Size()
	if s.family() != "broadcast" && s.family() != "reduce" && s.family() != "allreduce" {
		most /= (size + 1) / 2
	}
	table := make([]int, size*size)
	for i := range table {
		table[i] = random.IntN(most + 1)
	}
	symmetric := random.IntN(2) == 0
	s.count = func(from, to int) int {
		switch {
		case name == "alltoallv" && symmetric:
			return table[min(from, to)*size+max(from, to)]
		case name == "alltoallv":
			return table[from*size+to]
		case name != s.family():
			return table[to]
		}
		return table[0]
	}
	return s
}

// guarded returns a misaligned buffer, and a check that the bytes around it are intact.
func guarded(random *rand.Rand, size int) (buffer []byte, intact func() bool) {
	before := 8 + random.IntN(8)
	whole := bytes.Repeat([]byte{0xa5}, before+size+8)
	return whole[before : before+size], func() bool {
		return bytes.Count(whole[:before], []byte{0xa5})+bytes.Count(whole[before+size:], []byte{0xa5}) == before+8
	}
}

// run makes one rank's call, in place or not, and checks it.
func (s shape) run(c *core.Comm, random *rand.Rand, inputs [][]byte) error {
	rank := c.Rank()
	input, want := inputs[rank], s.expected(rank, inputs)
	send, sendIntact := guarded(random, len(input))
	recv, recvIntact := guarded(random, len(want))
	in, out := send, recv
	inPlace := s.name == "broadcast" || random.IntN(2) == 0
	for peer := range s.size {
		inPlace = inPlace && (s.name != "alltoallv" || s.count(rank, peer) == s.count(peer, rank))
	}
	if inPlace {
		_, whole := s.block(rank, s.size-1)
		start, end := s.block(rank, rank)
		recv, recvIntact = guarded(random, whole)
		send, in, out = recv, recv[:len(input)], recv[:len(want)]
		switch s.family() {
		case "gather", "allgather":
			in = recv[start:end]
		case "scatter", "reduce_scatter":
			out = recv[start:end]
		}
	}
	copy(in, input)
	var err error
	if call := s.call(rank, send, recv); random.IntN(2) == 0 {
		err = do(c, call)
	} else {
		var request core.Request
		if request, err = c.Start(ctx, call); err == nil {
			err = wait(request)
		}
	}
	switch {
	case err != nil:
		return err
	case !bytes.Equal(out, want):
		return fmt.Errorf("wrong result (in place: %v)", inPlace)
	case !sendIntact() || !recvIntact() || !inPlace && !bytes.Equal(in, input):
		return fmt.Errorf("wrote outside its output (in place: %v)", inPlace)
	}
	return nil
}

func TestEveryCollectiveMatchesAPlainReference(t *testing.T) {
	// Ranks that allow only TCP count as hosts of their own, which brings in the two-level algorithms.
	mixed := func(c *core.Config) { c.Transports = []string{"shm,tcp", "shm,tcp", "tcp"}[*c.Rank%3] }
	for name, option := range map[string]func(*core.Config){"shm": over("shm"), "tcp": over("tcp"), "mixed": mixed} {
		for _, size := range []int{1, 2, 3, 4, 7, 9} {
			t.Run(fmt.Sprint(name, size), func(t *testing.T) {
				j := startJob(t, size, option)
				random := rand.New(rand.NewPCG(uint64(size), uint64(name[0])))
				for round := range 4 * len(collectiveNames) {
					s := randomShape(random, collectiveNames[round%len(collectiveNames)], size)
					inputs := make([][]byte, size)
					for rank := range inputs {
						inputs[rank] = s.input(random, s.inputSize(rank))
					}
					for rank, err := range j.each(func(c *core.Comm) error {
						return s.run(c, rand.New(rand.NewPCG(uint64(round), uint64(c.Rank()))), inputs)
					}) {
						require.NoError(t, err, "round %d, rank %d: %s %v %v of %v", round, rank, s.name, s.dtype, s.op, s.counts(rank))
					}
				}
			})
		}
	}
}

func TestCollectivesLargerThanTheCaches(t *testing.T) {
	j, random := startJob(t, 3), rand.New(rand.NewPCG(1, 1))
	for _, name := range []string{"broadcast", "allreduce", "allgather", "alltoall"} {
		count := 9<<20/4 + 1
		if name == "allgather" || name == "alltoall" {
			count /= 3
		}
		s := shape{name: name, size: 3, dtype: core.Int32, count: func(int, int) int { return count }}
		inputs := [][]byte{s.input(random, s.inputSize(0)), s.input(random, s.inputSize(1)), s.input(random, s.inputSize(2))}
		j.all(t, func(c *core.Comm) error { return s.run(c, rand.New(rand.NewPCG(2, uint64(c.Rank()))), inputs) })
	}
}

// largeCall is a call that cannot end before every rank has taken part in it.
func largeCall(c *core.Comm, name string) core.Call {
	const count = 1 << 20
	s := shape{name: name, size: c.Size(), dtype: core.Int32, count: func(int, int) int { return count }}
	return s.call(c.Rank(), make([]byte, 4*count*c.Size()), make([]byte, 4*count*c.Size()))
}

// beginCollective has a child get some way into a collective that it cannot finish yet.
func beginCollective(c *core.Comm, name string) error {
	request, err := c.Start(ctx, largeCall(c, name))
	request.Ready(20 * time.Millisecond)
	return err
}

func TestARankKilledInsideEachCollectiveIsNamed(t *testing.T) {
	for _, transport := range transports {
		for _, name := range append([]string{"barrier", "split"}, collectiveNames...) {
			t.Run(transport+"/"+name, func(t *testing.T) {
				m := startMixedJob(t, 4, transport, patience)
				// Rank 1 comes late, so the others are part of the way through.
				requests := []core.Request{start(t, m.job[0], largeCall(m.job[0], name)), {}, start(t, m.job[2], largeCall(m.job[2], name))}
				m.child.run(t, name)
				m.child.kill()
				nextEvent(t, m.job[1], core.EventFailed)
				requests[1] = start(t, m.job[1], largeCall(m.job[1], name))
				for rank, request := range requests {
					err := wait(request)
					if err == nil && rank != 1 { // It needed nothing of the two.
						err = do(m.job[rank], core.Barrier())
					}
					requireError(t, err, core.ErrPeerUnavailable, 3, "rank 3 (", m.child.pid(), "is gone")
				}
				m.reform(t, 3).requireWorks(t)
			})
		}
	}
}

func TestReductionsGiveTheSameBitsWhateverTheArrivalOrder(t *testing.T) {
	eachTransport(t, 4, func(t *testing.T, j job) {
		seen := map[uint32]bool{}
		for shift := range 8 {
			results, requests := make([]float32, 4), make([]core.Request, 4)
			for i := range 4 {
				rank := (i*(1+shift/4*2) + shift) % 4
				input := []float32{1e8, 1, -1e8, 1}[rank : rank+1]
				requests[rank] = start(t, j[rank], core.Allreduce(bytesOf(input), bytesOf(results[rank:rank+1]), 1, core.Float32, core.Sum))
				requests[rank].Ready(time.Millisecond)
			}
			for rank, request := range requests {
				require.NoError(t, wait(request))
				seen[math.Float32bits(results[rank])] = true
			}
		}
		require.Len(t, seen, 1)
	})
}

func TestRequestsProgressWhileNoCallerIsInside(t *testing.T) {
	eachTransport(t, 3, func(t *testing.T, j job) {
		const count, calls = 1 << 19, 3
		var requests []core.Request
		var buffers [][]int64
		for range calls {
			for _, c := range j {
				buffer := slices.Repeat([]int64{int64(c.Rank() + 1)}, count)
				buffers = append(buffers, buffer)
				requests = append(requests, start(t, c, core.Allreduce(bytesOf(buffer), bytesOf(buffer), count, core.Int64, core.Sum)))
			}
		}
		// Only rank 0 is ever inside, and it cannot finish without the others.
		for i := len(requests) - len(j); i >= 0; i -= len(j) {
			require.NoError(t, wait(requests[i]))
		}
		for i, request := range requests {
			if i%len(j) != 0 {
				require.NoError(t, wait(request))
			}
			require.True(t, slices.Equal(buffers[i], slices.Repeat([]int64{6}, count)))
		}
	})
}

func TestARootCannotRunAheadWithoutBound(t *testing.T) {
	j := startJob(t, 2)
	const size, calls = 256 << 10, 256
	block := pattern(size, 1)
	var last core.Request
	for range calls {
		last = start(t, j[0], core.Broadcast(block, size, core.Uint8, 0))
	}
	require.False(t, last.Ready(200*time.Millisecond), "64 MiB went to a rank that has entered no collective")
	for range calls {
		got := make([]byte, size)
		require.NoError(t, do(j[1], core.Broadcast(got, size, core.Uint8, 0)))
		require.True(t, bytes.Equal(block, got))
	}
	require.NoError(t, wait(last))
}

func TestBadCollectiveArgumentsAreRefusedAndBreakNothing(t *testing.T) {
	j := startJob(t, 2)
	b := make([]byte, 64)
	for text, call := range map[string]core.Call{
		"root 2 is out of range":      core.Broadcast(b, 1, core.Int8, 2),
		"root -1 is out of range":     core.Reduce(b, b, 1, core.Int8, core.Sum, -1),
		"dtype 12":                    core.Allgather(b, b, 1, 12),
		"op 8":                        core.Allreduce(b, b, 1, core.Int8, 8),
		"avg":                         core.Allreduce(b, b, 1, core.Int32, core.Avg),
		"bxor":                        core.Allreduce(b, b, 1, core.Float32, core.BXor),
		"negative":                    core.Allreduce(b, b, -1, core.Int8, core.Sum),
		"send buffer is NULL":         core.Allreduce(nil, b, 1, core.Int8, core.Sum),
		"receive buffer has 15 bytes": core.Allgather(b[:8], b[16:31], 1, core.Int64),
		"overlap":                     core.Allreduce(b, b[4:], 8, core.Int8, core.Sum),
		"1 counts for 2 ranks":        core.Allgatherv(b, b, []int{1}, core.Int8),
		"in place they must be equal": core.Alltoallv(b, b, []int{1, 2}, []int{1, 3}, core.Int8),
		"the call is empty":           {},
	} {
		requireError(t, do(j[0], call), core.ErrInvalidArgument, -1, text)
	}
	requireError(t, do(j[0], core.Alltoall(b, b, math.MaxInt/2, core.Int64)), core.ErrLimit, -1, "limit")
	requireError(t, do(j[0], core.Allgatherv(b, b, []int{math.MaxInt, math.MaxInt}, core.Int8)), core.ErrLimit, -1, "limit")
	j.requireWorks(t)
}
