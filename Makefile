PYTHON ?= python3
BIN := .venv/bin
DATA ?= $(FEDASD_DATA)
PROFILE ?= default

.PHONY: demo test lint reproduce bench compose-test

demo: .venv/installed
	$(BIN)/fedasd demo

test: .venv/installed
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder --durations 15

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

reproduce: .venv/installed
	$(BIN)/python -m experiments.reproduce "$(DATA)" --profile $(PROFILE)

bench: .venv/installed .venv-peers/installed
	$(BIN)/fedasd offline python -m experiments.benchmarks.run "$(DATA)" $(JOBS)

compose-test: .venv/installed
	PYTHON=$(BIN)/python tests/deploy/compose.sh

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[test]'
	touch $@

.venv-peers/installed: experiments/benchmarks/peers/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement $<
	touch $@
