#include "textflag.h"

// func swapMode(mode uint32) uint32
TEXT ·swapMode(SB), NOSPLIT, $0-12
	STMXCSR ret+8(FP)
	LDMXCSR mode+0(FP)
	RET
