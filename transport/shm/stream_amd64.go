package shm

// streamLines copies one or more whole cache lines to an aligned dst, past the caches.
//
//go:noescape
func streamLines(dst, src *byte, size int)

func stream(dst, src []byte) {
	whole := len(src) &^ (cacheLine - 1)
	copy(dst[whole:], src[whole:])
	streamLines(&dst[0], &src[0], whole)
}
