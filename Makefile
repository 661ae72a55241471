MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
PYTHON ?= python3
WORKERS ?= 2

BIN := .venv/bin
INSTALL ?= $(BIN)/pip install
EXTRAS := $(if $(shell command -v nvidia-smi),[cuda])

.PHONY: run test lint

run: .venv/.installed
	$(BIN)/aserve --model $(MODEL) $(ARGS)

# One thread a worker: the test models are too small to gain from more, and workers would fight over the cores.
test: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n $(WORKERS) --dist loadfile $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy aserve

.venv/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) -e ".$(EXTRAS)"
	touch $@

.venv/.installed-dev: .venv/.installed
	$(INSTALL) -e ".[dev]"
	touch $@
