PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test test-demo test-long test-detectron2 lint bench gpu-check

setup: .venv/installed

.venv/installed: setup.cfg pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "reelcache needs Python 3.11 or later: make PYTHON=python3.12")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/reelcache demo

test: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -m 'not long' -n logical --maxprocesses 4 --dist loadfile

# The one long test that CI runs.
test-demo: setup
	$(BIN)/python -m pytest tests/test_packaging.py -k 'demo and wheel'

test-long: setup
	$(BIN)/python -m pytest -m long

test-detectron2:
	scripts/test-detectron2.sh

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy reelcache
	$(BIN)/lint-imports --no-logo

bench: setup
	$(BIN)/python -m benchmarks

# Needs no network. GPU_PYTHON names an interpreter that has the dependencies already.
GPU_PYTHON ?= $(BIN)/python
# Only these files are collected, so that the others' imports are not needed.
GPU_TESTS = $(shell grep -rlwE 'cuda|gpu' tests --include='test_*.py')
gpu-check: export HF_HUB_OFFLINE = 1
gpu-check: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),setup)
	$(GPU_PYTHON) -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "torch sees no CUDA GPU")'
	$(GPU_PYTHON) -m pytest -m cuda $(GPU_TESTS) --durations=5; tests=$$?; \
	$(GPU_PYTHON) -m benchmarks --device cuda extraction epoch && exit $$tests
