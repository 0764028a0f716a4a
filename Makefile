PYTHON ?= python3
# A pip requirement, so that a machine without a GPU can ask for a smaller build.
TORCH ?= torch
DEVICE ?= cpu
DATA ?= data
VENV ?= .venv
BIN := $(VENV)/bin
# One thread for each worker, in NumPy and in the processes that tests start too.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile

.PHONY: demo test test-slow lint bench gpu-check

demo: $(VENV)/.installed
	$(BIN)/python examples/quickstart.py

test: $(VENV)/.installed-dev
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.installed-dev
	$(PYTEST) -m slow

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.speed --device $(DEVICE) --data $(DATA)
	$(BIN)/python -m benchmarks.scaling --device $(DEVICE)

# It installs nothing, and takes .venv only if that is there.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu_check --device $(if $(filter file,$(origin DEVICE)),cuda,$(DEVICE))

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install "$(TORCH)" -e .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@
