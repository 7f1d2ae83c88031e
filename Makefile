PYTHON ?= python3
BIN := .venv/bin
# Further requirements for the environment, such as a version of torch.
PINS ?=

.PHONY: setup demo test test-cuda test-demo test-long test-detectron2 lint bench gpu-check

setup: .venv/installed

.venv/installed: setup.cfg pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "reelcache needs Python 3.11 or later: make PYTHON=python3.12")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable '.[dev]' $(PINS)
	touch $@

demo: setup
	$(BIN)/reelcache demo

QUICK_TESTS = OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n logical --maxprocesses 4 --dist loadfile
# Only these files are collected, so that the others' imports are not needed.
CUDA_TESTS = --cuda $(shell grep -rlwE 'cuda|gpu|simulated' tests --include='test_*.py')

test: test-cuda
	$(QUICK_TESTS) -m 'not long and not cuda'

# On the GPU if there is one, and else on the simulated device.
test-cuda: setup
	$(QUICK_TESTS) -m 'not long' $(CUDA_TESTS)

# The one long test that CI runs.
test-demo: setup
	$(BIN)/python -m pytest tests/test_packaging.py -k 'demo and wheel'

test-long: setup
	$(BIN)/python -m pytest -m 'long and not cuda'
	$(BIN)/python -m pytest -m long $(CUDA_TESTS)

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
gpu-check: export HF_HUB_OFFLINE = 1
gpu-check: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),setup)
	$(GPU_PYTHON) -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "torch sees no CUDA GPU")'
	$(GPU_PYTHON) -m pytest $(CUDA_TESTS) --durations=5; tests=$$?; \
	$(GPU_PYTHON) -m benchmarks --device cuda extraction epoch && exit $$tests
