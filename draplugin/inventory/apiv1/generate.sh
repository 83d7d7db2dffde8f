#!/bin/sh
# Regenerates this package from inventory.proto. It needs micromamba, to fetch protoc into .tools.
set -eu

protoc_version=5.29.3
grpc_plugin_version=v1.5.1 # protoc-gen-go has the version that go.mod gives protobuf

cd "$(dirname "$(go env GOMOD)")"
tools=$PWD/.tools/protoc-$protoc_version
[ -x "$tools/bin/protoc" ] ||
	micromamba create --quiet --yes --prefix "$tools" --override-channels --channel conda-forge "libprotobuf=$protoc_version"
GOBIN=$tools/bin go install google.golang.org/protobuf/cmd/protoc-gen-go
GOBIN=$tools/bin go install "google.golang.org/grpc/cmd/protoc-gen-go-grpc@$grpc_plugin_version"

PATH=$tools/bin:$PATH protoc --go_out=paths=source_relative:. --go-grpc_out=paths=source_relative:. \
	draplugin/inventory/apiv1/inventory.proto
