package schedule

func (p *Plan) reduceScatter(c *Call) {
	l := p.layout
	b := p.blocksOf(c)
	result := p.own(Output, &b)
	segment := l.segment(b.largest, l.size)
	switch {
	case l.size > 2 && l.flat() && segment <= Eager:
		for skip := 0; skip == 0 || skip < b.largest; skip += segment {
			p.meshReduce(&b, result, skip, segment)
		}
	case l.size <= 2 || b.short():
		all := p.everyone()
		p.halve(&all, &b, view{region: Input}, b.rotated(p.rank), result)
		p.finish(result, b.block(p.rank).size)
	default:
		for skip := 0; skip < b.largest; skip += segment {
			p.ringReduce(&b, result, skip, segment)
		}
	}
}

// halve is a reduce-scatter in log n rounds that sends n-1 blocks, for any n. A
// rank holds partial results for its own block and those that follow it round
// the end. Each round it hands the far half to the rank that owns the first of
// them. Its own block ends in result; the others pass through work.
func (p *Plan) halve(g *group, b *blocks, from, work view, result Span) {
	mine := b.block(g.me)
	if g.size == 1 {
		p.copy(result, from.span(mine), mine.size)
	}
	for held := g.size; held > 1; {
		kept, moved := (held+1)/2, held/2
		p.sendBlocks(g.rank(g.me+kept), from, b, g.me+kept, moved)
		for _, c := range b.cyclic(g.me, moved, new([2]piece)) {
			into := work.span(c)
			if kept == 1 {
				into = result
			}
			p.recvReduce(g.rank(g.me-kept), into, from.span(c), c.size)
		}
		if kept > moved { // one block is neither sent nor added to
			odd := b.block(wrap(g.me+moved, g.size))
			p.copy(work.span(odd), from.span(odd), odd.size)
		}
		p.wait()
		held, from = kept, work
	}
}

// meshReduce reduces one slice of every block in a single phase: each rank sends
// to every owner before it waits for any. So limit must not exceed Eager.
func (p *Plan) meshReduce(b *blocks, result Span, skip, limit int) {
	for i := 1; i < b.n; i++ {
		owner := wrap(p.rank+i, b.n)
		c := b.block(owner).slice(skip, limit)
		p.send(owner, Span{Input, c.offset}, c.size)
	}
	mine := b.block(p.rank).slice(skip, limit)
	partial, into := Span{Input, mine.offset}, result.plus(skip)
	for i := 1; i < b.n; i++ {
		p.recvReduce(wrap(p.rank-i, b.n), into, partial, mine.size)
		p.wait()
		partial = into
	}
	p.copy(into, partial, mine.size)
	p.finish(into, mine.size)
}

// ringReduce takes one slice of every block round the ring, to end at its owner.
func (p *Plan) ringReduce(b *blocks, result Span, skip, limit int) {
	g := p.ring()
	c := b.block(g.rank(g.me-1)).slice(skip, limit)
	partial := Span{Input, c.offset}
	for i := 2; i <= g.size; i++ {
		p.send(g.rank(g.me+1), partial, c.size)
		c = b.block(g.rank(g.me-i)).slice(skip, limit)
		partial = Span{Scratch, i % 2 * min(limit, share(b.largest, 1))}
		if i == g.size {
			partial = result.plus(skip)
		}
		p.recvReduce(g.rank(g.me-1), partial, Span{Input, c.offset}, c.size)
		p.wait()
	}
	p.finish(partial, c.size)
}
