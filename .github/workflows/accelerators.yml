name: Accelerators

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
  # CUDA and ROCm are compiled and loaded. oneAPI runs on SYCL's CPU device.
  hosted:
    name: ${{ matrix.backend }} without a GPU
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        backend: [cuda, rocm, oneapi]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        if: matrix.backend != 'rocm'
      - run: bash .ci/system-packages test-${{ matrix.backend }}
      - run: python -m pip install nox
      - run: nox -s test-${{ matrix.backend }}

  # The repository's variable GPU_RUNNERS lists the back ends that have a runner, as in ["cuda"].
  # Such a runner has that label, the driver and the toolkit.
  hardware:
    name: ${{ matrix.backend }} on its GPU
    if: vars.GPU_RUNNERS != '' && github.event_name != 'pull_request'
    runs-on: [self-hosted, linux, "${{ matrix.backend }}"]
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        backend: ${{ fromJSON(vars.GPU_RUNNERS) }}
    env:
      NOX_REQUIRE_GPU: "1"
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install nox
      - run: nox -s test-${{ matrix.backend }}
