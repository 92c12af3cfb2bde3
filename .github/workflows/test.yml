name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 75
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
      - name: Install Rust
        run: rustup toolchain install 1.95 --profile minimal --component clippy,rustfmt
      # The one-node cluster needs root. With CI=true, a test that would be skipped fails.
      - name: Test
        run: >-
          sudo --preserve-env=CI
          env "HOME=$HOME" "PATH=$PATH" RUSTUP_TOOLCHAIN=1.95 CARGO_INCREMENTAL=0
          tests/run
