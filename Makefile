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

# Two workers, as many tests mostly wait for a lease or a probe to run out.
test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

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
