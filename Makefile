PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Three keep two cores busy, since tests also wait.
PARALLEL ?= -n 3 --dist loadfile
# pip would compile on one core. Some packages hold files that are not meant to compile.
COMPILE := -c 'import compileall, sysconfig; compileall.compile_dir(sysconfig.get_path("purelib"), quiet=2, workers=0)'

.PHONY: demo test lab lint notebooks bench versions

demo: $(VENV)/.demo
	$(BIN)/python notebooks/run.py notebooks/01_quickstart.ipynb

# The tests start hundreds of interpreters. Under PYTHONDONTWRITEBYTECODE, each would compile the package again.
test: $(VENV)/.test
	$(BIN)/python -m compileall -q nbddp
	$(BIN)/pytest $(PARALLEL)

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
	$(BIN)/pip install --quiet --no-compile --editable '.[$(subst .,,$(@F))]'
	$(BIN)/python -W ignore $(COMPILE)
	touch $@

# The tests at both ends of the supported versions, in environments from conda-forge. `mamba` and `conda` work too.
CONDA ?= micromamba
ENVS ?= .versions
VERSIONS ?= oldest newest
# The notebooks are left out: their stored outputs are those of one version.
TESTS ?= tests
oldest.conda := python=3.10 pytorch-cpu=2.6 torchvision
oldest.pip := 'ipython==8.12.*' 'ipykernel==6.*'
newest.conda := python=3.14

versions: $(VERSIONS:%=$(ENVS)/%/.test)
	@failed=; for name in $(VERSIONS); do \
	    echo "== $$name =="; \
	    $(ENVS)/$$name/bin/python -m compileall -q nbddp; \
	    $(ENVS)/$$name/bin/python -m pip list 2>/dev/null | grep -E '^(ipykernel|ipython|torch) '; \
	    $(ENVS)/$$name/bin/python -m pytest $(PARALLEL) $(TESTS) || failed="$$failed $$name"; \
	done; test -z "$$failed" || { echo "Failed:$$failed"; exit 1; }

$(ENVS)/%/.test: pyproject.toml
	test -x $(@D)/bin/python || $(CONDA) create --yes --quiet --prefix $(abspath $(@D)) \
	    --override-channels --channel conda-forge $($*.conda) pip
	$(@D)/bin/python -m pip install --quiet --no-compile --editable '.[test]' $($*.pip)
	$(@D)/bin/python -W ignore $(COMPILE)
	touch $@
