PYTHON ?= python3
BIN := .venv/bin
# Bytecode files halve vLLM's start-up.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install serve test lint mutations

install: .venv/installed

.uv/bin/uv:
	$(PYTHON) -m venv .uv
	.uv/bin/pip install --quiet uv

.venv/installed: pyproject.toml | .uv/bin/uv
	.uv/bin/uv venv --quiet --allow-existing --python .uv/bin/python .venv
	.uv/bin/uv pip install --quiet --python $(BIN)/python --editable '.[dev,evals]'
	touch $@

serve: install
	$(BIN)/moe-plugin serve $(MODEL) $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The first run uses the GPU if there is one. The second always uses the CPU host.
GPU_TESTS := tests/kernels tests/gpu
test: lint
	$(BIN)/pytest -n 2 $(GPU_TESTS)
	MOE_PLUGIN_CPU=1 $(BIN)/pytest -n 2 --dist loadgroup $(addprefix --ignore=,$(GPU_TESTS))

mutations: install
	$(BIN)/python tests/mutations.py
