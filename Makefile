PYTHON ?= python3
EXTRAS ?= dev
SGLANG ?= .venv/sglang
BIN := .venv/bin
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))
GPU_REPORT ?= gpu-report.json
SEED = $(or $(patsubst --seed=%,%,$(filter --seed=%,$(subst --seed ,--seed=,$(ARGS)))),0)
INSTALLED := .venv/.installed-$(EXTRAS)

.PHONY: demo demo-agent test test-engines test-gpu lint venv constraints

demo: $(INSTALLED)  ## The whole subnet on this machine. Pass flags with ARGS="--seed 2".
	$(BIN)/grail localnet $(ARGS)

demo-agent: $(INSTALLED)  ## The same with an agent of two turns, under revision 2.
	GRAIL_GEN_MAX_TOKENS=12 $(BIN)/grail localnet --env boxes --cheat fake-observation \
		--windows 6 --dir runs/agent-$(SEED) $(ARGS)

test: lint  ## ALL=1 adds the slow tests.
	$(BIN)/pytest -n 2 --dist loadgroup $(if $(ALL),,-m "not slow")

test-engines: $(INSTALLED) $(SGLANG)/cpu-python  ## The engine contract, on a real SGLang server.
	GRAIL_TEST_SGLANG=$(abspath $(SGLANG))/cpu-python $(BIN)/pytest -m engines

# It installs nothing, so that it runs on a rented host without a network.
test-gpu:  ## The tests that need a GPU, then its benchmarks, into GPU_REPORT.
	$(GPU_PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("make test-gpu needs a CUDA device")'
	$(GPU_PYTHON) -m pytest -n 8 -m "gpu and not slow" --ignore tests/network --ignore tests/node; \
	tested=$$?; $(GPU_PYTHON) -m tools.gpu_report $(GPU_REPORT) && exit $$tested

$(SGLANG)/cpu-python: tools/sglang_cpu/install tools/sglang_cpu/requirements.txt
	PYTHON=$(PYTHON) tools/sglang_cpu/install $(SGLANG)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

venv: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("grail needs Python 3.11 or newer: run make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$(EXTRAS)]"
	@# The tests read only its chat templates, so its many dependencies are left out.
	$(if $(findstring dev,$(EXTRAS)),$(BIN)/pip install --quiet --no-deps --constraint constraints.txt trl)
	touch $@

# triton must stay at the version that torch's CUDA build asks for.
constraints:
	{ head -n 1 constraints.txt; $(BIN)/pip freeze --exclude-editable | sed 's/+.*//'; } > constraints.new
	mv constraints.new constraints.txt
