PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lab lint notebooks bench

demo: $(VENV)/.demo
	$(BIN)/python notebooks/run.py notebooks/01_quickstart.ipynb

test: $(VENV)/.test
	$(BIN)/pytest -n 2 --dist loadfile

lab: $(VENV)/.demo $(VENV)/.lab
	$(BIN)/jupyter lab notebooks/01_quickstart.ipynb

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy nbddp
	$(BIN)/lint-imports --no-cache

# Stores fresh outputs, from the CPU as in the tests.
notebooks: $(VENV)/.test
	CUDA_VISIBLE_DEVICES= $(BIN)/python notebooks/run.py --save notebooks/*.ipynb

bench: $(VENV)/.test
	$(BIN)/python benchmarks/run.py $(ONLY)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra of pyproject.toml.
$(VENV)/.demo $(VENV)/.lab $(VENV)/.test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$(subst .,,$(@F))]'
	touch $@
