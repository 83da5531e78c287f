version: "2"

run:
  build-tags: [machine, k8s]

linters:
  default: standard
  enable:
    - bodyclose
    - errorlint
    - gocritic
    - misspell
    - nolintlint
    - revive
    - unconvert
    - usetesting
  settings:
    misspell:
      ignore-rules: [cancelled]
  exclusions:
    presets:
      # Unchecked errors from Close, Print, Remove and the like.
      - std-error-handling

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/agentbox/agentbox]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
