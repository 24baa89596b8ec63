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
    name: ${{ matrix.session }}
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        session:
          - lint
          - types
          - test-install
          - test-docs
          - test-quantize-flow
          - test-tiers
          - test-sanitizers
          - test-browser
          - test-openvino
          - test-ray
          - test-toolchains
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        if: matrix.session == 'test-toolchains'
      - run: bash .ci/system-packages ${{ matrix.session }}
      - run: python -m pip install nox
      - run: nox -s ${{ matrix.session }}
