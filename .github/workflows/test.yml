name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    # GitHub's x86-64 Linux runners have KVM.
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      AGENTBOX_CACHE: /var/cache/agentbox-build
      # Fails the tests, rather than emulating, if the runner's KVM cannot boot a guest.
      AGENTBOX_LAB_KVM: "1"
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-go@v5
        with:
          go-version-file: go.mod
      - name: Make the build cache's directory
        run: sudo install -d -o "$USER" "$AGENTBOX_CACHE"
      - uses: actions/cache@v4
        with:
          path: ${{ env.AGENTBOX_CACHE }}
          key: build-${{ hashFiles('guest-kernel/**', 'rootfs/**', 'scripts/tools.sh', 'integration/engines/**', 'integration/machine/image.sh') }}
          restore-keys: build-
      - name: Lint and test
        run: |
          sudo git config --system safe.directory '*'
          sudo --preserve-env=AGENTBOX_CACHE,AGENTBOX_LAB_KVM env "PATH=$PATH" .ci/run
      - name: Hand the build cache back
        if: always()
        run: sudo chown -R "$USER" "$AGENTBOX_CACHE"
