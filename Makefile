MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
PYTHON ?= python3
# The vLLM that suits this machine lives in .venv. VLLM= asks for the other, which gets a folder of its own.
# Unless PYTHON= is given, a .venv that is there is asked, since it sees the bridge that it was made beside.
ASKED := $(or $(if $(filter file,$(origin PYTHON)),$(if $(realpath .venv/bin/python),.venv/bin/python)),$(PYTHON))
SUITED := $(shell $(ASKED) -E $(dir $(lastword $(MAKEFILE_LIST)))locks/choose.py)
override VLLM := $(or $(VLLM),$(SUITED))
# Tests run on the CPU and on the stand-in. DEVICE=hpu runs them on a real card; cpu or standin picks one.
DEVICE ?=

VENV := $(if $(filter $(SUITED),$(VLLM)),.venv,.venv-$(VLLM))
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed-$(VLLM)
PYTEST := TEST_DEVICES=$(DEVICE) $(BIN)/python -m pytest
# A card takes one process at a time.
PARALLEL := $(if $(filter hpu,$(DEVICE)),,-n 2 --dist loadgroup)
WITHOUT_VLLM := --ignore tests/cli --ignore tests/plugin --ignore tests/end_to_end --ignore tests/test_backport.py \
	--ignore tests/test_deploy.py
# mypy follows the installed vLLM, so it leaves out the code that is only for the other.
MYPY_0.26.0 := --always-true ON_0_26 --exclude v0_36
MYPY_0.36.0 := --always-false ON_0_26 --exclude 'v0_26|backports'

.PHONY: install serve test test-quick test-slow lint bench backport

install: $(INSTALLED)

$(INSTALLED): $(wildcard locks/vllm-$(VLLM).txt) locks/install.sh locks/environment.sh setup.py
	locks/install.sh $(VENV) $(VLLM) $(PYTHON)
	touch $@

serve: $(INSTALLED)
	VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo VLLM_NO_USAGE_STATS=1 \
		exec $(BIN)/vllm serve $(MODEL) --host 127.0.0.1 $(ARGS)

test: $(INSTALLED)
	$(PYTEST) $(PARALLEL) $(ARGS)

test-quick: $(INSTALLED)
	$(PYTEST) $(PARALLEL) $(WITHOUT_VLLM) $(ARGS)

test-slow: $(INSTALLED)
	$(PYTEST) -m slow -s $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --cache-dir .mypy_cache/$(VLLM) $(MYPY_$(VLLM))
	$(BIN)/lint-imports --no-cache

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(ARGS)

backport:
	@.ci/backport.sh "$(COMMIT)" "$(TO)"
