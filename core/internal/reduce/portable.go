package reduce

import (
	"math"
	"runtime"
	"unsafe"

	"gocomm/internal/data"
)

type integer interface {
	int8 | uint8 | int16 | uint16 | int32 | uint32 | int64 | uint64
}

type float interface{ float32 | float64 }

// portable makes the suite that runs anywhere, and that defines the right bits.
func portable() *suite {
	s := &suite{name: "portable"}
	addIntegers[int8](s, data.Int8)
	addIntegers[uint8](s, data.Uint8)
	addIntegers[int16](s, data.Int16)
	addIntegers[uint16](s, data.Uint16)
	addIntegers[int32](s, data.Int32)
	addIntegers[uint32](s, data.Uint32)
	addIntegers[int64](s, data.Int64)
	addIntegers[uint64](s, data.Uint64)
	addFloats(s, data.Float16, fromFloat16, toFloat16)
	addFloats(s, data.BFloat16, fromBFloat16, toBFloat16)
	addFloats(s, data.Float32, math.Float32frombits, toFloat32)
	addFloats(s, data.Float64, math.Float64frombits, toFloat64)
	return s
}

// at gives the element at an offset. The supported CPUs need no alignment.
func at[T any](p unsafe.Pointer, offset int) *T { return (*T)(unsafe.Add(p, offset)) }

func addIntegers[T integer](s *suite, t data.Type) {
	k, width := &s.kernels[t], t.Size()
	k[data.Sum] = func(dst, a, b unsafe.Pointer, size int) {
		each(dst, a, b, size, width, func(x, y T) T { return x + y })
	}
	k[data.Prod] = func(dst, a, b unsafe.Pointer, size int) {
		each(dst, a, b, size, width, func(x, y T) T { return x * y })
	}
	k[data.Min] = func(dst, a, b unsafe.Pointer, size int) {
		each(dst, a, b, size, width, func(x, y T) T { return min(x, y) })
	}
	k[data.Max] = func(dst, a, b unsafe.Pointer, size int) {
		each(dst, a, b, size, width, func(x, y T) T { return max(x, y) })
	}
	k[data.BAnd] = func(dst, a, b unsafe.Pointer, size int) {
		each(dst, a, b, size, width, func(x, y T) T { return x & y })
	}
	k[data.BOr] = func(dst, a, b unsafe.Pointer, size int) {
		each(dst, a, b, size, width, func(x, y T) T { return x | y })
	}
	k[data.BXor] = func(dst, a, b unsafe.Pointer, size int) {
		each(dst, a, b, size, width, func(x, y T) T { return x ^ y })
	}
}

// each is small enough to be inlined, together with f.
func each[T integer](dst, a, b unsafe.Pointer, size, width int, f func(x, y T) T) {
	for i := 0; i < size; i += width {
		*(*T)(unsafe.Add(dst, i)) = f(*(*T)(unsafe.Add(a, i)), *(*T)(unsafe.Add(b, i)))
	}
}

// addFloats adds a type that is stored as T and computed as F.
func addFloats[T integer, F float](s *suite, t data.Type, widen func(T) F, narrow func(F) T) {
	k, width := &s.kernels[t], t.Size()
	kernel := func(op func(x, y F) F) Kernel {
		return func(dst, a, b unsafe.Pointer, size int) {
			defer leaveStandardMode(enterStandardMode())
			for i := 0; i < size; i += width {
				*at[T](dst, i) = narrow(op(widen(*at[T](a, i)), widen(*at[T](b, i))))
			}
		}
	}
	k[data.Sum] = kernel(func(x, y F) F { return x + y })
	k[data.Prod] = kernel(func(x, y F) F { return x * y })
	k[data.Min] = kernel(func(x, y F) F { return min(x, y) })
	k[data.Max] = kernel(func(x, y F) F { return max(x, y) })
	k[data.Avg] = k[data.Sum]
	s.dividers[t] = func(buffer unsafe.Pointer, size, n int) {
		defer leaveStandardMode(enterStandardMode())
		for i := 0; i < size; i += width {
			*at[T](buffer, i) = narrow(widen(*at[T](buffer, i)) / F(n))
		}
	}
}

// enterStandardMode puts the thread in IEEE 754's default mode and returns the
// mode that it had. Go's own threads inherit the host program's mode, so the
// goroutine must stay on this one meanwhile.
func enterStandardMode() uint32 {
	runtime.LockOSThread()
	return swapMode(standardMode)
}

func leaveStandardMode(saved uint32) {
	swapMode(saved)
	runtime.UnlockOSThread()
}
