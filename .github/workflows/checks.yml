name: Checks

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
  nox:
    name: ${{ matrix.session }} on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04]
        session:
          - lint
          - types
          - test
          - test-contract
          - test-export
          - test-quantize
          - test-nativebuild
          - test-engine
          - test-install
          - test-quantize-flow
          - test-tiers
          - test-sanitizers
          - test-browser
          - test-openvino
          - test-ray
          - test-toolchains
          - test-cuda
          - test-rocm
          - test-oneapi
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        if: contains(fromJSON('["test-toolchains", "test-cuda", "test-oneapi"]'), matrix.session)
      - run: bash .ci/system-packages ${{ matrix.session }}
      - run: python -m pip install nox
      - run: nox -s ${{ matrix.session }}
      - run: nox -R -s test -- -m slow
        if: matrix.session == 'test'
