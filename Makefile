PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Three keep two cores busy, since tests also wait.
PARALLEL ?= -n 3 --dist loadfile --no-loadscope-reorder
# pip would compile on one core. Some packages hold files that are not meant to compile, and half of all are never imported.
COMPILE := -c 'import compileall, re, sysconfig; compileall.compile_dir(sysconfig.get_path("purelib"), quiet=2, workers=0, \
    rx=re.compile("/tests/|/transformers/models/(?!auto|gpt2|bert)[^/]+/(?!__init__)"))'
PACKAGES := import sysconfig; print(sysconfig.get_path("purelib"))

.PHONY: demo quick test lab lint notebooks bench versions colab

demo: $(VENV)/.demo
	$(BIN)/python notebooks/run.py notebooks/01_quickstart.ipynb

# The tests that start no process.
quick: $(VENV)/.test
	$(BIN)/pytest -q tests/unit

# The tests start hundreds of interpreters. Under PYTHONDONTWRITEBYTECODE, each would compile the package again.
test: $(VENV)/.test
	$(BIN)/python -m compileall -q nbddp
	$(BIN)/pytest $(PARALLEL)

lab: $(VENV)/.lab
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

# The tests on the oldest versions, Colab's and the newest, in environments from conda-forge. `mamba` and `conda` work too.
CONDA ?= micromamba
ENVS ?= .versions
VERSIONS ?= oldest colab newest
# The notebooks are left out: their stored outputs are those of one version.
TESTS ?= tests
oldest.conda := python=3.10 pytorch-cpu=2.6 torchvision
oldest.pip := 'ipython==8.12.*' 'ipykernel==6.*'
# torch is one release behind Colab's.
colab.conda := python=3.13 pytorch-cpu=2.10 torchvision
colab.pip := ipython==7.34.0 ipywidgets==7.7.1 ipykernel==6.17.1 traitlets==5.7.1 psutil==5.9.5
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

# A few of the tests on Colab's pins, in an environment that borrows all else from .venv, torch above all.
SMOKE := $(ENVS)/colab-smoke
SMOKE_TESTS ?= tests/integration/ipython/test_colab.py \
    tests/integration/ipython/test_exploring.py \
    tests/integration/rank/test_debugging.py::test_pdb_on_opens_it_and_what_is_assigned_there_stays \
    'tests/integration/rank/test_debugging.py::test_a_nan_on_one_rank_is_found_with_debug_and_training_goes_on[cpu]' \
    tests/integration/rank/test_debugging.py::test_paused_ranks_take_turns_and_one_that_waits_gives_way \
    tests/integration/rank/test_debugging.py::test_input_asks_for_each_rank_and_the_stop_button_ends_it \
    tests/integration/rank/test_debugging.py::test_status_and_a_stalled_dashboard_give_each_ranks_stack \
    tests/integration/serialization/test_kinds.py::test_to_a_rank_and_back \
    tests/integration/rank/test_ranks.py::test_figures_displays_and_the_last_expression_show_inline \
    tests/integration/rank/test_ranks.py::test_magics_shell_commands_and_await \
    'tests/integration/rank/test_ranks.py::test_ranks_follow_a_module_beside_the_notebook[autoreload]' \
    tests/integration/controller/test_faults.py::test_an_interrupt_keeps_the_state_and_pulls_the_outputs \
    'tests/integration/controller/test_faults.py::test_a_deadlock_ends_the_cell_and_says_where_each_rank_is[new group]' \
    tests/integration/ipython/test_dashboard.py::test_a_widget_moves_while_the_cell_runs_and_a_static_copy_stays

colab: $(SMOKE)/.pins
	$(SMOKE)/bin/python -m compileall -q nbddp
	$(SMOKE)/bin/python -m pytest $(SMOKE_TESTS)

# The last four are what the pins import and .venv lacks. Their other dependencies would bring a second Jupyter.
$(SMOKE)/.pins: Makefile $(VENV)/.test
	$(BIN)/python -m venv --clear --without-pip $(SMOKE)
	$(BIN)/python -c '$(PACKAGES)' > "$$($(SMOKE)/bin/python -c '$(PACKAGES)')/borrowed.pth"
	$(SMOKE)/bin/python -m pip install --quiet --ignore-installed --no-deps $(colab.pip) \
	    backcall ipython-genutils nest-asyncio pickleshare
	touch $@
