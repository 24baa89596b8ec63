name: Benchmarks

on: workflow_dispatch

permissions:
  contents: read

jobs:
  bench:
    runs-on: ubuntu-24.04
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install nox
      # Any English text of 4,096 tokens can score quality. The runner has this one.
      - run: nox -s bench -- --text /usr/share/common-licenses/GPL-3
