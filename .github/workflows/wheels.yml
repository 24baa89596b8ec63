name: Wheels

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
    paths: ["**/pyproject.toml", "**/CMakeLists.txt", "**/*.cmake", .github/workflows/wheels.yml]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  wheels:
    name: manylinux on ${{ matrix.machine }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        include:
          - { machine: x86_64, os: ubuntu-24.04 }
          - { machine: aarch64, os: ubuntu-24.04-arm }
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install nox
      - run: nox -s wheels
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.machine }}
          path: dist/manylinux/*.whl
          if-no-files-found: error
