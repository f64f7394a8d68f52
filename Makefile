PYTHON ?= python3
BIN := .venv/bin
SOURCE := orchestrator models
PYTEST := pytest --numprocesses 3 --dist loadgroup --no-loadscope-reorder

# Every process that Ray starts would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install install-oldest demo style types lint suite test test-cluster test-oldest test-gpu docs bench bench-gpu

install: .venv/.installed
install-oldest: .venv-oldest/.installed

.venv/.installed: constraints.txt
.venv-oldest/.installed: constraints-oldest.txt
.venv/.installed .venv-oldest/.installed: pyproject.toml
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --constraint $(filter %.txt,$^) --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/orchestrator sweep fastgrnn

style: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports

# At a low priority, so that beside the tests it takes the time in which they wait.
types: install
	nice $(BIN)/mypy $(SOURCE)

lint: style types

suite: install
	$(BIN)/$(PYTEST) --ignore tests/cluster

test: style
	$(MAKE) --no-print-directory --jobs 2 types suite

# These start whole clusters, and slow down all other tests beside them.
test-cluster: install
	$(BIN)/pytest tests/cluster

test-oldest: install-oldest
	.venv-oldest/bin/$(PYTEST)

test-gpu: install
	$(BIN)/pytest tests/gpu

# Each prints its figures as a line of JSON. docs/benchmarks.md explains them.
bench: install
	$(BIN)/python benchmarks/commands.py
	$(BIN)/python benchmarks/scan.py
	$(BIN)/python benchmarks/steps.py --torch-compile
	$(BIN)/torchrun --nproc-per-node 2 --master-addr 127.0.0.1 benchmarks/steps.py --rounds 21
	$(BIN)/python benchmarks/steps_on_ray.py
	$(BIN)/python benchmarks/batches.py
	$(BIN)/python benchmarks/slots.py results
	$(BIN)/python benchmarks/slots.py memory
	$(BIN)/python benchmarks/sharing.py decisions
	$(BIN)/python benchmarks/sharing.py jobs
	$(BIN)/python benchmarks/own_code.py
	$(BIN)/python benchmarks/loader.py
	$(BIN)/python benchmarks/sharding.py
	$(BIN)/python benchmarks/mlflow_writer.py
	$(BIN)/python benchmarks/dashboard.py
	$(BIN)/python benchmarks/sweeps.py small
	$(BIN)/python benchmarks/sweeps.py promotion
ifdef DATA
	$(BIN)/python benchmarks/thousand_trials.py $(DATA)
	$(BIN)/python benchmarks/time_to_result.py $(DATA) --results runs/time_to_result
endif

bench-gpu: install
	for precision in fp32 bf16 fp16; do \
	  $(BIN)/python benchmarks/steps.py mlp fastgrnn ssm --device cuda --precision $$precision \
	    --compile cuda_graphs --rounds 3 --seconds 1 || exit; done
	$(BIN)/python benchmarks/steps.py --device cuda --rounds 5
	$(BIN)/python benchmarks/trm_paper_size.py

docs: install
	$(BIN)/python -m orchestrator.config.manual > docs/settings.md
	$(BIN)/python -m orchestrator.api_reference > docs/api.md
