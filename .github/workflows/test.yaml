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
      # For the test of deploy/rayservice.yaml, which skips without KubeRay's schema.
      - uses: actions/checkout@v5
        with:
          repository: ray-project/kuberay
          ref: 59d663aeec13760646da3db9c1cf8cfe883e30b7  # v1.7.0
          sparse-checkout: ray-operator/config/crd/bases
          path: kuberay
          persist-credentials: false
      - run: mv kuberay "$RUNNER_TEMP"
      - run: make setup
      - run: make --jobs=2 test
        env:
          KUBERAY_CRDS: ${{ runner.temp }}/kuberay/ray-operator/config/crd/bases
      - uses: actions/upload-artifact@v5
        with:
          name: dist
          path: dist/sluice_serve-*
          if-no-files-found: error

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      # The image needs more room than a runner has free.
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/hostedtoolcache
      - run: docker build --file deploy/Dockerfile --tag sluice .
      - name: Check the image, as far as that needs no GPU
        run: |
          docker run --rm sluice pip check
          docker run --rm sluice pip show nixl flashinfer-cubin
          docker run --rm --volume "$PWD/configs:/configs:ro" sluice sluice check /configs/autoscaling.yaml
