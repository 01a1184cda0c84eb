PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup run test test-long chaos lint

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

# Flags go in ARGS: make run ARGS='--port 9000 --decode 2'
run: setup
	@exec $(BIN)/kvrelay up $(ARGS)

test: setup
	$(BIN)/pytest $(ARGS)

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
