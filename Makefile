PYTHON ?= python3
BIN := .venv/bin
TOO_OLD := kvrelay needs Python 3.11 or newer. Name one, as in: make run PYTHON=python3.12

.PHONY: setup run test test-long chaos lint

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@test -x $(BIN)/pip || $(PYTHON) -c 'import sys; sys.version_info < (3, 11) and sys.exit("$(TOO_OLD)")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

# Flags go in ARGS: make run ARGS='--port 9000 --decode 2'
run: setup
	@exec $(BIN)/kvrelay up $(ARGS)

# Three workers even on two cores, as many tests mostly wait for a lease or a probe to run out.
# The files run in order, so the slow end-to-end tests start first and no worker idles at the end.
test: setup
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder $(ARGS)

test-long: setup
	$(BIN)/pytest -m long $(ARGS)

chaos: setup
	$(BIN)/python -m chaos.sim
	$(BIN)/python -m chaos.live

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
