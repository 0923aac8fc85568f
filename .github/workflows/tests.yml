name: tests

on:
  push:
    branches: [main]
  pull_request:
  # Mondays, for exhaustive and torch-nightly alone.
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          # The notebooks' stored outputs come from this version.
          - { python: "3.11", tests: tests notebooks }
          - { python: "3.14", tests: tests }
          - { python: "3.10", tests: tests, pins: "torch==2.6.* ipython==8.12.* ipykernel==6.*" }
          # Colab's.
          - python: "3.13"
            tests: tests
            pins: torch==2.11.* ipython==7.34.0 ipywidgets==7.7.1 ipykernel==6.17.1 traitlets==5.7.1 psutil==5.9.5
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Install
        env:
          PINS: ${{ matrix.pins }}
        run: |
          sudo apt-get update -qq
          sudo apt-get install -y -qq --no-install-recommends dataset-fashion-mnist
          read -ra pins <<<"$PINS"
          python -m venv .venv
          .venv/bin/pip install --editable '.[test]' "${pins[@]}"
          touch .venv/.test
      - name: Lint
        if: matrix.python == '3.11'
        run: make lint
      # With CI=true a test fails where it would skip, and the runner is not root.
      - name: Test
        env:
          CI: "false"
        run: .venv/bin/pytest -n 2 --dist loadfile ${{ matrix.tests }}

  # Most of the suite forks, sends POSIX signals or reads /proc. These files do none of that.
  other-systems:
    if: github.event_name != 'schedule'
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        run: python -m pip install --editable ".[test]"
      - name: Test
        run: >-
          python -m pytest tests/integration/test_portable.py tests/integration/test_light_import.py
          tests/unit/test_public_names.py tests/unit/controller/test_placement.py tests/unit/controller/test_name_rules.py
          tests/unit/controller/test_fault_rules.py tests/unit/introspect/test_reads.py tests/unit/data/test_loader_plans.py

  exhaustive:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install
        run: |
          sudo apt-get update -qq
          sudo apt-get install -y -qq --no-install-recommends dataset-fashion-mnist
      # With CI=true a test fails where it would skip, and the runner is not root.
      - name: Test
        run: make test CI=false EXHAUSTIVE=1

  # Shows which patch or private name the next torch breaks, before it is released.
  torch-nightly:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 45
    env:
      # With CI=true a test fails where it would skip, and the CPU wheel cannot run simulated GPUs.
      CI: "false"
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - name: Install
        run: |
          sudo apt-get update -qq
          sudo apt-get install -y -qq --no-install-recommends dataset-fashion-mnist
          python -m pip install --pre torch torchvision --index-url https://download.pytorch.org/whl/nightly/cpu
          python -m pip install --editable '.[test]'
          python -c "import torch; print(torch.__version__); assert 'dev' in torch.__version__"
      - name: Train
        run: python -m pytest tests/integration/test_main_job.py
      - name: Patches and private names
        if: ${{ !cancelled() }}
        run: python -m pytest tests/compat
