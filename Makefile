PYTHON ?= python3
# `make test VLLM=0.35` takes that release of vLLM, in an environment of its own.
VENV := .venv$(if $(VLLM),-$(VLLM))
BIN := $(VENV)/bin
# Bytecode files halve vLLM's start-up.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install serve test test-plugin test-cuda-platform lint mutations

install: $(VENV)/installed

.uv/bin/uv:
	$(PYTHON) -m venv .uv
	.uv/bin/pip install --quiet uv

$(VENV)/installed: pyproject.toml | .uv/bin/uv
	.uv/bin/uv venv --quiet --allow-existing --python .uv/bin/python $(VENV)
	.uv/bin/uv pip install --quiet --python $(BIN)/python --editable '.[dev,evals]' \
		$(if $(VLLM),'vllm==$(VLLM).*')
	touch $@

serve: install
	$(BIN)/moe-plugin serve $(MODEL) $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# These use the GPU if there is one. The others never do.
GPU_TESTS := tests/kernels tests/gpu
test: install
	$(MAKE) --jobs 2 lint test-cuda-platform
	$(BIN)/pytest -n 2 $(GPU_TESTS)
	MOE_PLUGIN_CPU=1 $(BIN)/pytest -n 2 --dist loadgroup $(addprefix --ignore=,$(GPU_TESTS))

# Only the tests that depend on vLLM's release.
test-plugin: test-cuda-platform
	MOE_PLUGIN_CPU=1 $(BIN)/pytest -n 2 --dist loadgroup tests/plugin tests/e2e

test-cuda-platform: install
	MOE_TESTS_CUDA_PLATFORM=1 $(BIN)/pytest tests/cuda_platform

mutations: install
	$(BIN)/python tests/mutations.py
