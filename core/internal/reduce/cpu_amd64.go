package reduce

// standardMode is MXCSR with every exception masked, and nothing else set.
const standardMode = 0x1f80

// swapMode sets MXCSR and returns what it was.
func swapMode(mode uint32) uint32

// supported gives the suites that this CPU can run, the fastest first.
func supported() []*suite { return []*suite{portable()} }
