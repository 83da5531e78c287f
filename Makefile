PREFIX ?= /usr/local
DESTDIR ?=
# Arguments for the integration tests, such as TESTFLAGS='-run TestEgress -v'.
TESTFLAGS ?=
# SLOW=1 adds the tests that are marked slow.
SLOW ?=
ifneq ($(filter-out 0 1,$(SLOW)),)
$(error SLOW is 1 or 0, not $(SLOW))
endif
export AGENTBOX_LAB_SLOW = $(SLOW)
# Which benchmarks to run, and how many times each figure is taken.
BENCH ?= .
ROUNDS ?= 5
# How many sandboxes the soak runs, and what chooses their faults.
SANDBOXES ?= 200
SEED ?= 1
FUZZTIME ?= 30s

# The lab takes agentbox and the engines from PATH.
IN_LAB = engines=$$(scripts/tools.sh engines) && PATH="$(CURDIR)/build/bin:$$engines:$$PATH:/usr/sbin:/sbin"
# git refuses to describe a checkout to root if another user owns it.
export GOFLAGS := $(shell go env GOFLAGS) -buildvcs=false
# With the settings of the build, what it has compiled is not compiled again.
AS_BUILT = CGO_ENABLED=0 GOFLAGS="$$GOFLAGS -trimpath"
# make lint does the vetting.
LAB_TEST = $(IN_LAB) $(AS_BUILT) go test -vet=off -count=1 -timeout=90m
# Puts a set of tools that only slow tests need on PATH.
if_slow = $(if $(filter 1,$(SLOW)),tools=$$(scripts/tools.sh $1) && PATH="$$PATH:$$tools" &&)
UNIT_PACKAGES = $$(go list ./... | grep -v /integration)

.PHONY: build install dist demo lab test test-all test-unit test-integration test-upgrade test-agents test-k8s test-kvm soak fuzz bench lint generate clean build-deps demo-deps test-deps
# Two suites at once would starve each other's VMs.
.NOTPARALLEL:

build: build-deps
	@scripts/build.sh build

install: build
	@scripts/install-tree.sh build "$(DESTDIR)$(PREFIX)"

dist: build
	@scripts/dist.sh build dist

demo: demo-deps build
	@tools=$$(scripts/tools.sh demo) && PATH="$(CURDIR)/build/bin:$$tools:$$PATH:/usr/sbin:/sbin" \
		$(AS_BUILT) go run ./integration/cmd/lab integration/demo.sh

lab: test-deps build
	@$(IN_LAB) $(AS_BUILT) go run ./integration/cmd/lab

test: test-unit test-integration

test-all:
	@$(MAKE) --keep-going SLOW=1 test-unit test-integration test-upgrade test-agents test-k8s test-kvm demo

test-unit: test-deps
	clients=$$(scripts/tools.sh clients) && AGENTBOX_LAB_CLIENTS="$$clients" go test -vet=off -race -timeout=30m $(UNIT_PACKAGES)

test-integration: test-deps build
	@older=$$(scripts/tools.sh debian-engines) && debian=$$(scripts/tools.sh debian-image) && \
		clients=$$(scripts/tools.sh clients) && export AGENTBOX_LAB_CLIENTS="$$clients" && \
		$(call if_slow,devcontainer) export AGENTBOX_LAB_DEBIAN_ENGINES="$$older" AGENTBOX_LAB_DEBIAN_IMAGE="$$debian" && \
		clients=$$(scripts/tools.sh api-clients) && export AGENTBOX_LAB_API_CLIENTS="$$clients" && \
		$(LAB_TEST) ./integration $(TESTFLAGS)

test-upgrade: test-deps build
	@released=$$(scripts/tools.sh released) && export AGENTBOX_LAB_RELEASED="$$released" && \
		$(LAB_TEST) ./integration -run '^TestUpgrade' $(TESTFLAGS)

test-agents: test-deps build
	@agents=$$(scripts/tools.sh agents) && export AGENTBOX_LAB_AGENTS="$$agents" && \
		$(LAB_TEST) ./integration -run '^TestRealAgents' $(TESTFLAGS)

test-k8s: test-deps build
	@kubernetes=$$(scripts/tools.sh kubernetes) && PATH="$$kubernetes:$$PATH" && $(call if_slow,critest) \
		$(call if_slow,agent-sandbox) export AGENTBOX_LAB_AGENT_SANDBOX="$$tools" && \
		$(LAB_TEST) -tags k8s ./integration -run '^Test(CRI|Kubernetes)' $(TESTFLAGS)

test-kvm: test-deps dist
	TESTFLAGS="$(patsubst -%,-test.%,$(TESTFLAGS))" integration/machine/test.sh dist/agentbox_*.deb

soak:
	@$(MAKE) test-integration SLOW=1 TESTFLAGS="-v -timeout=3h -run TestSoak -soak.sandboxes=$(SANDBOXES) -soak.seed=$(SEED)"

fuzz: test-deps
	@scripts/fuzz.sh $(FUZZTIME)

bench:
	go test -run NONE -bench . ./policy
	go test -run NONE -bench PushMemory -benchtime 1x ./internal/network/jailed
	go test -run NONE -bench Upload -benchtime 21x ./internal/network/jailed
	@project=$$(scripts/tools.sh node-project) && AGENTBOX_LAB_NODE_PROJECT="$$project" \
		$(MAKE) test-integration TESTFLAGS="-run NONE -bench '$(BENCH)' -benchtime $(ROUNDS)x"

lint:
	@scripts/deps.sh lint
	@go mod download
	$(AS_BUILT) go vet -tags machine,k8s ./...
	tools=$$(scripts/tools.sh lint) && $(AS_BUILT) "$$tools/golangci-lint" run && "$$tools/actionlint"
	shellcheck --external-sources .ci/run $$(git ls-files '*.sh')

generate:
	@scripts/deps.sh generate
	tools=$$(scripts/tools.sh protoc) && PATH="$$tools:$$PATH" protoc --go_out=. --go_opt=paths=source_relative \
		--go-ttrpc_out=. --go-ttrpc_opt=paths=source_relative agent/api/*.proto internal/e2b/envd/*.proto

clean:
	rm -rf build dist

build-deps:
	@scripts/deps.sh build

demo-deps:
	@scripts/deps.sh build demo

# go mod download is silent, where a build would print a line for each module.
test-deps:
	@scripts/deps.sh build test
	@go mod download
