PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test checked lint bench jobs gpu

demo: .venv/installed
	$(BIN)/halfcat bench demo

test: .venv/installed-dev
	$(BIN)/pytest -q

# The kernels compiled with checks of their fixed arrays, under the random tests.
checked: .venv/installed-dev
	NUMBA_BOUNDSCHECK=1 HALFCAT_TEST_SEEDS=$${HALFCAT_TEST_SEEDS:-1} $(BIN)/pytest -q \
		tests/safety/test_bounds.py tests/safety/test_sweep.py -k "not gigabytes and not billion"

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-dev
	$(BIN)/halfcat bench joins cuts --chart docs/speed.png

# One job: make jobs JOBS=search
jobs: .venv/installed-dev
	$(BIN)/python benchmarks/jobs.py $(JOBS)

# For a GPU machine whose Python has the packages already: installs and downloads nothing.
gpu:
	PYTHONPATH=src $(PYTHON) -m pytest -q tests/cuda
	PYTHONPATH=src $(PYTHON) -m halfcat bench --device cuda

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@ .venv/installed
