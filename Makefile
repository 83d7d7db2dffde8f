# Targets that run containers need root. Each one fetches or builds what it lacks into .tools.

# The packages to check, and flags for go test, as in: make e2e PKGS=./test/e2e ARGS='-run Smoke -v'
PKGS ?= ./...
ARGS ?=

# Where make dist writes, and the version that it links in: by default, what git describe says.
DIST ?= dist
VERSION ?=

# The target build has vetted everything, which go test would do again for each set of flags.
TEST = go test -vet=off

# End-to-end tests mostly wait, so more of them run at once than there are cores.
E2E = $(TEST) -tags e2e -count=1 -timeout 25m -parallel 8 $(ARGS)

# Only the packages that have end-to-end tests: those with a test file that the tag adds.
# The guest needs the machine to itself, and kubeadm is not part of make test.
TEST_FILES = go list -f '{{.ImportPath}} {{.TestGoFiles}} {{.XTestGoFiles}}'
E2E_PKGS = $$({ $(TEST_FILES) -tags e2e $(PKGS); $(TEST_FILES) -e $(PKGS); } | sort | uniq -u | cut -d' ' -f1 | uniq | grep -Ev '/test/(vm|vm/.*|kubeadm)$$')

# The linter's cache holds absolute paths. If checkouts share it, one gets findings for another's files.
export GOLANGCI_LINT_CACHE = $(CURDIR)/.tools/lint-cache

# The bed would build the agent itself, but without the network, where modules may have to come from.
BUILD_PLAYGROUND = echo 'building the agent, which takes a few minutes the first time ...' && \
	flock .tools/nodeagent.lock go build -o .tools/bin/ ./examples/nodeagent ./test/testbed/playground

.PHONY: help run cluster test lint build apidiff api cross dist unit sim e2e e2e-kubelet vm kubeadm bench bench-growth tools clean root
.NOTPARALLEL:

help: ## List the targets.
	@sed -n 's/^\([a-z0-9-]*\):.*## /\1\t/p' Makefile | expand -t 14

run: root ## Run the sample manifests on a standalone node, until Ctrl-C.
	@tools/install node
	@$(BUILD_PLAYGROUND)
	@exec .tools/bin/playground

cluster: root ## Run them on a node with a control plane, and print a kubeconfig.
	@tools/install node control-plane loop-driver
	@$(BUILD_PLAYGROUND)
	@flock .tools/csidriver.lock go build -o .tools/bin/ ./examples/csidriver
	@exec .tools/bin/playground -cluster

test: root lint build apidiff unit sim cross dist e2e vm ## Run everything that CI runs.

lint: ## Run the linters, on the nested modules too.
	@tools/install lint
	.tools/bin/golangci-lint run --allow-serial-runners $(PKGS)
ifeq ($(PKGS),./...)
	cd tools/apidiff && ../../.tools/bin/golangci-lint run --allow-serial-runners
	test/users/with-checkout ../../.tools/bin/golangci-lint run --allow-serial-runners ./provider ./vendoragent
endif

build: ## Compile and vet.
	go build $(PKGS)
	go vet -tags e2e $(PKGS)

apidiff: ## Hold the public packages to the baseline in api/.
	go test -C tools/apidiff .
	go run -C tools/apidiff . ../..

api: ## Record changes in that baseline. A documented name may break only with a step in CHANGELOG.md.
	go run -C tools/apidiff . -w ../..

cross: ## Compile everything for linux/arm64, and the portable packages for macOS and Windows.
	@tools/release cross

dist: ## Build static amd64 and arm64 archives of the agent, with checksums.
	@tools/release dist "$(DIST)" "$(VERSION)"

unit: ## Run the unit tests with the race detector.
	@tools/install cc
	$(TEST) -race $(ARGS) $(PKGS)

sim: ## Simulate the agent under faults, from 300 seeds.
	GOGC=400 $(TEST) -count=1 -timeout 60m ./test/sim -seeds 300 $(ARGS)

e2e: root tools ## Run the end-to-end tests.
	$(info $(E2E) $(PKGS))
	@$(E2E) -p 3 $(E2E_PKGS)

e2e-kubelet: root tools ## Run the end-to-end tests against the stock kubelet.
	$(info NODEKIT_AGENT=kubelet $(E2E) $(PKGS))
	@NODEKIT_AGENT=kubelet $(E2E) -p 3 $(E2E_PKGS)

vm: root tools ## Run the tests in the guest: cgroup v2, systemd, NUMA.
	$(E2E) ./test/vm/...

kubeadm: root ## Have kubeadm build a cluster with the agent as its kubelet. Not part of make test.
	@tools/install node control-plane kubeadm
	@go mod download
	$(E2E) ./test/kubeadm

bench: root ## Compare the agent with the stock kubelet. Nothing else should be running.
	@tools/install node control-plane kubelet
	@go mod download
	go run ./test/bench $(ARGS)

bench-growth: root ## Measure the agent with 110 and 1,100 pods on a fake runtime. Likewise.
	@tools/install node control-plane
	@go mod download
	go test -tags e2e -run '^$$' -bench Growth -benchtime 1x -timeout 60m ./test/growth $(ARGS)

tools: ## Fetch or build all that the end-to-end tests need.
	@tools/install node control-plane old-containerd kubelet last-release guest metrics-server csi device-plugin bpf
	@go mod download
	@test/users/with-checkout go list -deps ./provider ./vendoragent >/dev/null

clean: ## Remove those programs, the archives, and the logs of failed tests.
	rm -rf .tools .run dist

root:
	@[ "$$(id -u)" = 0 ] || { echo 'Running containers needs root. Try: sudo env "PATH=$$PATH" make $(MAKECMDGOALS)' >&2; exit 1; }
