name: Tests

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
  together:
    name: every package on ${{ matrix.python }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13"]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install nox
      - run: nox -s test
      - run: nox -R -s test -- -m slow

  alone:
    name: ${{ matrix.package }} on ${{ matrix.versions }}
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        package: [contract, export, quantize, nativebuild, engine, cli]
        versions: ["3.11", "3.12", "3.13", lowest]
    env:
      UV_TORCH_BACKEND: cpu
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.versions == 'lowest' && '3.11' || matrix.versions }}
      - run: python -m pip install nox
      - run: nox -s 'matrix(${{ matrix.package }}-${{ matrix.versions }})'
