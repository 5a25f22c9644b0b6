name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: bash .ci/run

  # Platforms that the docs make no claim for until these jobs have passed.
  platforms:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install . torch pytest psutil tensordict
      - run: python -m pytest -q --noconftest tests/safety/test_without_kernels.py
      - if: runner.os != 'Windows'
        run: >-
          python -m pytest -q tests/test_joins.py tests/test_cuts.py tests/test_casts.py tests/test_padding.py
          tests/test_random_layouts.py tests/half_math tests/half_sparse
