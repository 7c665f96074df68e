# make fuzz        run each fuzz target for FUZZTIME; make test runs only their seeds
# make vulncheck   look for known vulnerabilities in Go and in the modules that are used
#
# VULNDB names another database, such as a mirror or file:///a/copy.

FUZZTIME ?= 20s
FUZZ_FLAGS ?=
VULNDB ?= https://vuln.go.dev
GOVULNCHECK_VERSION := 1.10.0

.PHONY: fuzz vulncheck

fuzz:
	@grep -r --include='*_test.go' --exclude-dir='$(notdir $(BUILD))' -o '^func Fuzz[A-Za-z]*' . | sort | while IFS=': ' read -r file _ target; do \
	  echo "$$target in $$(dirname $$file)"; \
	  GOCOMM_INTERFACE=lo $(CGO) test "$$(dirname $$file)" -run '^$$' -fuzz "^$$target\$$" -fuzztime $(FUZZTIME) -fuzzminimizetime 1s $(FUZZ_FLAGS) || exit; \
	done

GOVULNCHECK := $(BUILD)/tools/govulncheck-$(GOVULNCHECK_VERSION)/govulncheck
$(GOVULNCHECK):
	GOBIN="$(abspath $(@D))" $(GO) install golang.org/x/vuln/cmd/govulncheck@v$(GOVULNCHECK_VERSION)

# A database that cannot be reached is no finding, and no clean bill either.
vulncheck:
	@if why=$$($(PYTHON) -c 'import sys, urllib.request as r; r.urlopen(sys.argv[1], timeout=20)' '$(VULNDB)/index/db.json' 2>&1); then \
	  $(MAKE) $(GOVULNCHECK) && $(WITH_UCX) $(GOVULNCHECK) -db '$(VULNDB)' ./...; \
	else \
	  echo "NOT CHECKED for vulnerabilities: the database at $(VULNDB) cannot be reached ($$(echo "$$why" | tail -n 1))"; \
	fi
