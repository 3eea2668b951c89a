# Each target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
VENV ?= .venv
LOWEST := $(VENV)-lowest
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# Tests start hundreds of interpreters. Under PYTHONDONTWRITEBYTECODE each would compile it all anew.
COMPILE := -m compileall -q perfmodel collectors
# tests/conftest.py puts the slow files first, and xdist must keep that order.
WORKERS := -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test lint lowest schema rehearse oracles

demo: $(VENV)/core
	$(BIN)/perfmodel predict examples/support-bot/axolotl.yaml --gpu A100-80GB --price 1.5

test: $(VENV)/dev
	$(BIN)/python $(COMPILE)
	$(BIN)/pytest $(WORKERS)

lint: $(VENV)/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The commands that need no torch, on the lowest versions that pyproject.toml admits.
lowest: $(LOWEST)/ready
	$(LOWEST)/bin/python $(COMPILE)
	$(LOWEST)/bin/pytest $(WORKERS) tests/test_core_commands.py tests/machine tests/runs \
		tests/promises/test_stored_files.py tests/readers/test_real_configs.py \
		$(foreach name,calibrate check_each data plan predict runs,tests/cli/test_$(name).py)

schema: $(VENV)/core
	$(BIN)/python -m perfmodel.spec.schema > perfmodel/job.schema.json

# The GPU campaign at toy size. Its QLoRA and 8-bit jobs are skipped without bitsandbytes.
rehearse: $(VENV)/dev
	PYTHON=$(BIN)/python sh data/campaign/run.sh "$$(mktemp -d)" rehearse

# The readers against the frameworks' own parsers. CONFIGS names folders of more configs.
oracles: $(VENV)/dev
	$(BIN)/python -m benchmarks.oracles $(if $(CONFIGS),--configs $(CONFIGS))

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/core: pyproject.toml | $(BIN)/python
	$(PIP) --editable .
	touch $@

# The tests hold the memory formulas to this release of torch.
$(VENV)/dev: pyproject.toml | $(BIN)/python
	$(PIP) torch==2.13.0
	$(PIP) --editable '.[dev]'
	touch $@

$(LOWEST)/ready: pyproject.toml .ci/lowest.py
	PYENV_VERSION=3.10 $(OLDEST_PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/pip install --quiet --disable-pip-version-check tomli
	$(LOWEST)/bin/python .ci/lowest.py > $(LOWEST)/pins.txt
	$(LOWEST)/bin/pip install --quiet --disable-pip-version-check --requirement $(LOWEST)/pins.txt \
		--editable . hypothesis pytest pytest-xdist
	touch $@
