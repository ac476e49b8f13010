# Each target sets up what it needs in $(VENV). An environment that is already there is added to.
# The first interpreter of 3.14 or later. From /, a version manager does not insist on .python-version.
FIND_PYTHON = import sys; sys.version_info < (3, 14) or print(sys.executable)
PYTHON ?= $(firstword $(shell for directory in . /; do for name in python3 python3.14 python3.15; do \
	(cd $$directory && $$name -c '$(FIND_PYTHON)'); done; done 2>/dev/null) python3)
VENV ?= .venv
BIN := $(VENV)/bin
# For example: make bench BENCH="lenet mlp --data FOLDER"
BENCH ?= all
# For example: make gpu-check GPU_CHECK="--data FOLDER"
GPU_CHECK ?=

.PHONY: demo test type-check unit-tests test-cuda gpu-check bench

demo: $(VENV)/.has-demo
	$(BIN)/python examples/digits.py

test: $(VENV)/.has-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(MAKE) --no-print-directory --jobs 2 type-check unit-tests

type-check: $(VENV)/.has-test
	$(BIN)/mypy

unit-tests: $(VENV)/.has-test
	$(BIN)/pytest -q -n 2

# The GPU path, compiled and emulated. It needs g++, and no GPU.
test-cuda: $(VENV)/.has-test-cuda
	$(BIN)/pytest -n 2 --dist loadfile -m cuda tests/cuda

# On a machine with a GPU. It installs nothing: $(PYTHON) runs the checkout as it is.
gpu-check: PYTHON = python3
gpu-check: export PYTHONPATH := $(CURDIR):$(CURDIR)/protocols$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu-check: export DEEPLAYER_CACHE_DIR ?= $(CURDIR)/build/cache
gpu-check: WORKERS = $(shell $(PYTHON) -c 'import xdist; print("-n auto --maxprocesses 8")' 2>/dev/null)
gpu-check:
	@$(PYTHON) -m benchmarks.gpu --card
	DEEPLAYER_TEST_GPU=1 $(PYTHON) -m pytest -q $(WORKERS) -m cuda tests/cuda; tests=$$?; \
	$(PYTHON) -m benchmarks.gpu $(GPU_CHECK) && exit $$tests

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(BENCH)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-demo: EXTRAS = datasets,plot
$(VENV)/.has-test: EXTRAS = dev
$(VENV)/.has-test-cuda: EXTRAS = test-cuda
$(VENV)/.has-bench: EXTRAS = datasets,peers
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[$(EXTRAS)]'
	touch $@
