PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
SOURCE := orchestrator models

.PHONY: install demo test lint docs

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/orchestrator sweep fastgrnn

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(SOURCE)
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest

docs: install
	$(BIN)/python -m orchestrator.config.manual > docs/settings.md
