package reduce

// standardMode is FPCR with nothing set.
const standardMode = 0

// swapMode sets FPCR and returns what it was.
func swapMode(mode uint32) uint32

// supported gives the suites that this CPU can run, the fastest first.
func supported() []*suite { return []*suite{portable()} }
