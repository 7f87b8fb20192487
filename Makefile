# The development environment needs Python 3.11 or newer: make PYTHON=python3.12 test
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: train test test-quick benchmark

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

train: $(READY)
	$(BIN)/ppo-variants train --env CartPole-v1 --run-dir runs/first
	$(BIN)/ppo-variants report runs/first

test: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --quiet --numprocesses 2

test-quick: $(READY)
	$(BIN)/pytest --quiet --numprocesses 2 -m "not slow"

benchmarks/.venv/.ready: benchmarks/requirements.txt
	$(PYTHON) -m venv benchmarks/.venv
	benchmarks/.venv/bin/python -m pip install --quiet --requirement $<
	touch $@

benchmark: $(READY) benchmarks/.venv/.ready
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/interfaces.py
	$(BIN)/python benchmarks/ranks.py
	$(BIN)/python benchmarks/footprint.py
	$(BIN)/python benchmarks/learning.py
	$(BIN)/python benchmarks/commands.py
	$(BIN)/python benchmarks/tuner.py
