# The same make targets as on any machine. This has not yet run on GitHub.
name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # The tests of deploy/monitoring skip without it. The runner has Chromium, for the page's.
      - run: sudo apt-get update && sudo apt-get install --yes --no-install-recommends prometheus
      - run: make setup
      - run: make --jobs=2 test
      - uses: actions/upload-artifact@v5
        with:
          name: dist
          path: dist/sluice_serve-*
          if-no-files-found: error
