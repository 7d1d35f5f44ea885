PYTHON ?= python3
BIN := .venv/bin
PARALLEL := --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: demo docs test test-all test-lowest lint

demo: .venv/installed
	$(BIN)/anysize demo

# The page of commands is made by the command `typer`, and is silently left empty if that fails.
docs: .venv/installed-docs
	$(BIN)/python docs/scripts/settings.py
	PATH="$(CURDIR)/$(BIN):$$PATH" NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build
	grep -q -e --minutes site/reference/commands/index.html

test: .venv/installed-test
	$(BIN)/python -m pytest $(PARALLEL) -m "not slow"

test-all: .venv/installed-test
	$(BIN)/python -m pytest $(PARALLEL)

# The suite on the lowest version of each dependency that pyproject.toml allows.
test-lowest: | $(BIN)/pip
	$(BIN)/python -m pip install uv
	$(BIN)/uv venv --clear --python $(BIN)/python .venv-lowest
	$(BIN)/uv pip install --python .venv-lowest --resolution lowest-direct -e ".[test]"
	.venv-lowest/bin/python -m pytest $(PARALLEL)

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install -e .
	touch $@

.venv/installed-test: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install -e ".[test]"
	touch $@ .venv/installed

.venv/installed-docs: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install -e ".[docs]"
	touch $@ .venv/installed
