PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install constraints demo lint test bench

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -q cisa
	touch $@

constraints:
	$(PYTHON) -m venv --clear $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	sed -i '/^#/!d' constraints.txt
	$(BIN)/pip freeze --exclude-editable >>constraints.txt

demo: install
	$(BIN)/cisa demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/cisa compile
	$(BIN)/pytest --numprocesses auto

bench: install
	$(BIN)/python -m tests.benchmarks.speed
