//go:build !amd64

package shm

func stream(dst, src []byte) { copy(dst, src) }
