PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
SOURCE := orchestrator models

# Every process that Ray starts would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test lint docs bench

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
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

# Each prints its figures as a line of JSON. docs/benchmarks.md explains them.
bench: install
	$(BIN)/python benchmarks/commands.py
	$(BIN)/python benchmarks/scan.py
	$(BIN)/python benchmarks/steps.py
	$(BIN)/torchrun --nproc-per-node 2 --master-addr 127.0.0.1 benchmarks/steps.py
	$(BIN)/python benchmarks/steps_on_ray.py
	$(BIN)/python benchmarks/batches.py
	$(BIN)/python benchmarks/driver.py
	$(BIN)/python benchmarks/sweeps.py trials
	$(BIN)/python benchmarks/sweeps.py long
	$(BIN)/python benchmarks/sweeps.py start

docs: install
	$(BIN)/python -m orchestrator.config.manual > docs/settings.md
