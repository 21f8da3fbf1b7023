CONFIG ?= configs/app.yaml
PYTHON ?= python3
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

# Which vLLM to install: gpu, cpu, or none where neither build exists.
ifneq ($(shell uname -s),Linux)
VLLM ?= none
else
VLLM ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo gpu || echo cpu)
endif

TO_SERVE := .venv/installed-$(VLLM) $(if $(filter none,$(VLLM)),,.venv/fetched-model)

BIN := $(CURDIR)/.venv/bin
# Holds what the wheel declares and nothing else, as a user's environment would.
WHEEL_ENV := $(CURDIR)/.venv/wheel
# Compiled now, since each Ray worker would otherwise do it as it starts.
COMPILE ?= --compile-bytecode
INSTALL := "$(BIN)/uv" pip install --quiet $(COMPILE) --python "$(BIN)/python" --editable
CPU_TORCH := "$(BIN)/pip" install --quiet --no-deps torch==2.13.0+cpu

export PATH := $(BIN):$(PATH)
export RAY_USAGE_STATS_ENABLED := 0
export VLLM_NO_USAGE_STATS := 1

.PHONY: demo docs serve test test-quick pytest lint wheel setup

serve: $(TO_SERVE)
	exec "$(BIN)/sluice" serve $(CONFIG)

demo: .venv/installed-demo
	@"$(BIN)/python" examples/demo.py

test: lint wheel pytest

# For the edit loop: no Ray, vLLM or browser, and none of the tests that are marked slow.
test-quick: $(TO_SERVE)
	"$(BIN)/ruff" check .
	"$(BIN)/pytest" -n2 -q -m 'not (long or vllm or slow)' --ignore tests/e2e --ignore tests/fuzz $(ARGS)

# Two workers: one takes the Ray clusters in turn, the other all the rest. ARGS=-n0 uses one process.
pytest: wheel
	WHEEL_ENV="$(WHEEL_ENV)" "$(BIN)/pytest" -n2 $(ARGS)

lint: setup
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

# Builds dist/, the wheel from the sdist, and installs it for tests/e2e/test_wheel.py.
wheel: setup
	"$(BIN)/uv" build --quiet --clear --offline --no-build-isolation --python "$(BIN)/python"
	"$(BIN)/uv" pip install --quiet --offline --no-deps --reinstall --python "$(WHEEL_ENV)" dist/*.whl
	"$(BIN)/uv" pip check --quiet --python "$(WHEEL_ENV)"

# The config's reference and schema, from its models.
docs: setup
	"$(BIN)/python" -m serving.config.schema docs

setup: $(TO_SERVE) .venv/installed-wheel

.venv/bin/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Sluice needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	"$(BIN)/pip" install --quiet uv

.venv/installed-demo: pyproject.toml | .venv/bin/uv
	$(INSTALL) .
	@touch $@

.venv/installed-wheel: pyproject.toml | .venv/bin/uv
	"$(BIN)/uv" venv --quiet --clear --python "$(BIN)/python" "$(WHEEL_ENV)"
	"$(BIN)/uv" pip install --quiet $(COMPILE) --python "$(WHEEL_ENV)" --requirements pyproject.toml
	@touch $@

.venv/installed-none: pyproject.toml | .venv/bin/uv
	$(INSTALL) '.[dev]'
	@touch $@

.venv/installed-gpu: pyproject.toml | .venv/bin/uv
	$(INSTALL) '.[dev,gpu]'
	@touch $@

# pip's own sources are tried first, for machines behind a mirror. The three packages left out are
# built for CUDA's torch and fail to import beside this one; text models need none of them.
.venv/installed-cpu: pyproject.toml | .venv/bin/uv
	$(CPU_TORCH) 2>/dev/null || $(CPU_TORCH) --index-url https://download.pytorch.org/whl/cpu
	@printf '%s\n' torchvision torchaudio torchcodec >.venv/left-out.txt
	$(INSTALL) '.[dev,cpu]' --excludes .venv/left-out.txt
	@touch $@

.venv/fetched-model: | .venv/installed-$(VLLM)
	"$(BIN)/hf" download $(MODEL) --include '*.json' --include '*.safetensors' --include '*.txt'
	@touch $@
