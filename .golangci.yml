version: "2"

run:
  build-tags: [machine, k8s]

linters:
  default: standard
  enable:
    - bodyclose
    - depguard
    - errorlint
    - gocritic
    - misspell
    - nolintlint
    - revive
    - unconvert
    - usetesting
  settings:
    # The layout in docs/architecture.md. A longer prefix in allow outweighs one in deny.
    depguard:
      rules:
        policy:
          list-mode: lax
          files: ["${config-path}/policy/**", "!$test"]
          allow: [net/netip, net/textproto, net/url, github.com/agentbox/agentbox/internal/util/lazyregexp]
          deny:
            - {pkg: github.com/agentbox/agentbox, desc: policy imports nothing of ours}
            - {pkg: os, desc: policy does no I/O}
            - {pkg: net, desc: policy does no I/O}
            - {pkg: syscall, desc: policy does no I/O}
        vmm:
          list-mode: lax
          files: ["${config-path}/vmm/**"]
          allow:
            - github.com/agentbox/agentbox/vmm
            - github.com/agentbox/agentbox/internal/host/jail
            - github.com/agentbox/agentbox/internal/util
          deny: [{pkg: github.com/agentbox/agentbox, desc: vmm imports nothing else of ours}]
        guest:
          list-mode: lax
          files: ["${config-path}/agent/**", "${config-path}/cmd/agentbox-agent/**"]
          allow: [github.com/agentbox/agentbox/agent]
          deny: [{pkg: github.com/agentbox/agentbox, desc: host and guest share only agent/api}]
        host:
          list-mode: lax
          files: ["${config-path}/internal/**", "${config-path}/shim/**", "!$test"]
          deny:
            - {pkg: github.com/agentbox/agentbox/agent$, desc: host and guest share only agent/api}
            - {pkg: github.com/agentbox/agentbox/shim, desc: only cmd imports the shim}
            - {pkg: github.com/agentbox/agentbox/internal/cli, desc: only cmd imports the commands}
            - {pkg: github.com/agentbox/agentbox/integration, desc: that is for tests}
        shim:
          list-mode: lax
          files: ["${config-path}/shim/**", "!$test"]
          allow: [github.com/agentbox/agentbox/internal/network/jailed]
          deny:
            - {pkg: github.com/agentbox/agentbox/agent, desc: the guest is reached through internal/sandbox}
            - {pkg: github.com/agentbox/agentbox/internal/sandbox/guest, desc: the guest is reached through internal/sandbox}
            - {pkg: github.com/agentbox/agentbox/internal/manager, desc: containerd's client would double the size of the shim}
            - {pkg: connectrpc.com/connect, desc: only the command serves the API}
            - {pkg: github.com/agentbox/agentbox/vmm, desc: the VM is reached through internal/sandbox}
            - {pkg: github.com/agentbox/agentbox/internal/network, desc: the network is reached through internal/sandbox}
        lifecycle:
          list-mode: lax
          files: ["${config-path}/internal/sandbox/*.go", "!$test"]
          allow:
            - github.com/agentbox/agentbox/internal/sandbox/guest
            - github.com/agentbox/agentbox/internal/audit
            - github.com/agentbox/agentbox/internal/host/paths
          deny: [{pkg: github.com/agentbox/agentbox, desc: the lifecycle reaches its parts through interfaces}]
        agent-client:
          list-mode: lax
          files: ["${config-path}/internal/**", "!**/internal/sandbox/{guest,sandboxtest}/**", "!**/internal/host/engine/**", "!$test"]
          deny:
            - {pkg: github.com/containerd/ttrpc, desc: only internal/sandbox/guest talks to the agent}
            - {pkg: github.com/hashicorp/yamux, desc: only internal/sandbox/guest talks to the agent}
        parts:
          list-mode: lax
          files: ["${config-path}/internal/**", "!**/internal/{sandbox,cli,host/doctor,e2b,fleet,mcpserver,manager,run,verify}/**"]
          deny:
            - {pkg: github.com/agentbox/agentbox/internal/sandbox, desc: it puts the parts together and they do not know of it}
            - {pkg: github.com/agentbox/agentbox/agent, desc: only internal/sandbox talks to the guest}
            - {pkg: github.com/agentbox/agentbox/vmm, desc: only internal/sandbox runs a VM}
        util:
          list-mode: lax
          files: ["${config-path}/internal/util/**"]
          allow: [github.com/agentbox/agentbox/internal/util]
          deny: [{pkg: github.com/agentbox/agentbox, desc: utilities know nothing of agentbox}]
    misspell:
      ignore-rules: [cancelled]
  exclusions:
    presets:
      # Unchecked errors from Close, Print, Remove and the like.
      - std-error-handling
    rules:
      # These implement fuse.RawFileSystem, which documents them.
      - {path: internal/workspace/guard/fusefs/, linters: [revive], text: 'exported method FS\.\w+ should have comment'}

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/agentbox/agentbox]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
