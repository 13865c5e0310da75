name: tox

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tox:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        environment: [lint, docs, tests, slow, cluster, deepspeed]
    env:
      # PyPI's torch for Linux is a CUDA build of several GB.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install the examples' data
        if: matrix.environment == 'tests'
        run: sudo apt-get update && sudo apt-get install -y dataset-fashion-mnist fortunes
      - run: pip install tox
      - run: tox -e ${{ matrix.environment }}
