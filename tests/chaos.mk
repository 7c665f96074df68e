# make chaos   take real processes through random faults, on each transport
#
# A failure prints its seed. SEED repeats the choice of faults, but not their timing.

FAULTS ?= 1000
SEED ?= 0

.PHONY: chaos

chaos:
	$(CGO) test ./tests -run '^TestChaos$$' -count=1 -v -timeout 0 -faults $(FAULTS) -seed $(SEED) -failure-timeout 1s
