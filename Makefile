PREFIX ?= /usr/local
DESTDIR ?=
# Arguments for the integration tests, such as TESTFLAGS='-run TestEgress -v'.
TESTFLAGS ?=

# The lab takes agentbox and the engines from PATH.
IN_LAB = engines=$$(scripts/tools.sh engines) && PATH="$(CURDIR)/build/bin:$$engines:$$PATH:/usr/sbin:/sbin"
UNIT_PACKAGES = $$(go list ./... | grep -v /integration)

.PHONY: build install demo lab test test-unit test-integration lint generate clean build-deps test-deps

build: build-deps
	@scripts/build.sh build

install: build
	@scripts/install-tree.sh build "$(DESTDIR)$(PREFIX)"

demo: test-deps build
	@$(IN_LAB) go run ./integration/cmd/lab integration/demo.sh

lab: test-deps build
	@$(IN_LAB) go run ./integration/cmd/lab

test: test-unit test-integration

test-unit: test-deps
	go test -race $(UNIT_PACKAGES)

test-integration: test-deps build
	$(IN_LAB) go test -count=1 -timeout=40m ./integration $(TESTFLAGS)

lint:
	@scripts/deps.sh lint
	go vet ./...
	tools=$$(scripts/tools.sh lint) && "$$tools/golangci-lint" run
	shellcheck --external-sources .ci/run $$(git ls-files '*.sh')

generate:
	@scripts/deps.sh generate
	tools=$$(scripts/tools.sh protoc) && PATH="$$tools:$$PATH" protoc --go_out=. --go_opt=paths=source_relative \
		--go-ttrpc_out=. --go-ttrpc_opt=paths=source_relative agent/api/agent.proto

clean:
	rm -rf build dist

build-deps:
	@scripts/deps.sh build

test-deps:
	@scripts/deps.sh build test
