# The development environment needs Python 3.11 or newer: make PYTHON=python3.12 test
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
OLDEST := .venv-oldest
BENCHMARKS := speed interfaces ranks footprint learning commands tuner

.PHONY: train test test-quick test-oldest benchmark benchmark-check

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
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal

test-quick: $(READY)
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal -m "not slow"

# Every extra but box2d, whose bound on Gymnasium would hide the package's own.
$(OLDEST)/.ready: pyproject.toml Makefile
	$(PYTHON) -m venv --clear $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet uv==0.14.0
	$(OLDEST)/bin/uv pip install --quiet --python $(OLDEST) --resolution lowest-direct \
		pytest==9.2.0 optuna-dashboard==0.21.0 \
		--editable ".[classic,mujoco,atari,contrib,dask,envpool,onnx,postgres,tensorboard,video]"
	touch $@

# With a kernel cache of its own, since two versions of Numba would keep replacing each other's files.
test-oldest: $(OLDEST)/.ready
	NUMBA_CACHE_DIR=$(CURDIR)/$(OLDEST)/kernels $(OLDEST)/bin/pytest --quiet --disable-warnings \
		tests/test_dependencies.py tests/envs/test_vector_adapters.py tests/runs/test_zoo_runs.py \
		tests/algorithms/test_released_models.py tests/studies/test_tuning.py::test_study_format_1_still_opens

benchmarks/.venv/.ready: benchmarks/requirements.txt
	$(PYTHON) -m venv benchmarks/.venv
	benchmarks/.venv/bin/python -m pip install --quiet --requirement $<
	touch $@

benchmark: $(READY) benchmarks/.venv/.ready
	for name in $(BENCHMARKS); do $(BIN)/python benchmarks/$$name.py || exit; done

# Each script on a tiny budget, keeping no results. The peers take part if `make benchmark` has installed them.
benchmark-check: $(READY)
	for name in $(BENCHMARKS) configs gpu; do BENCHMARK_CHECK=1 $(BIN)/python benchmarks/$$name.py || exit; done
