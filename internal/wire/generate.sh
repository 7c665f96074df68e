#!/bin/sh
# Regenerates the *.pb.go files. Run it from the repository root, with PYTHON
# naming an interpreter that has the pinned grpcio-tools (it carries protoc).
set -eu
"${PYTHON:-python3}" -m grpc_tools.protoc -I. \
  --plugin=protoc-gen-go="$(go tool -n protoc-gen-go)" \
  --go_out=. --go_opt=paths=source_relative internal/wire/*.proto
