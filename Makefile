# Every target sets up what it needs in .venv. `make VENV=path` uses another environment.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
EXTRAS := dgl,bench,test,lint
BIN := $(VENV)/bin
NATIVE := $(shell find csrc tests/emulator -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: run test lint build sanitize fuzz test-large test-old gpu-check

run: build
	@$(BIN)/python -m bifurdgl.train.demo

test: build
	$(BIN)/python -m pytest -q

sanitize: build
	$(BIN)/python scripts/sanitize.py $(addprefix tests/test_,kernels.py stack.py activations.py graph.py cuda.py) \
		$(addprefix tests/test_general_layer.py::test_,random_cases each_option_alone without_gradients) \
		tests/test_feature_norm.py::test_eval_mode_takes_the_running_statistics_and_leaves_them

fuzz: build
	BIFURDGL_TEST_PROFILE=long $(BIN)/python scripts/sanitize.py -k random_cases \
		tests/test_kernels.py tests/test_general_layer.py

test-large: build
	BIFURDGL_TEST_LARGE=1 $(BIN)/python -m pytest -q tests/test_large.py

# For a GPU machine without a network, so it installs nothing: .venv if there is one, else PYTHON's.
gpu-check:
	$(PYTHON) scripts/gpu_check.py

lint: $(VENV)/.packages
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

build: $(VENV)/.built

# Runs a command of the set-up with its output in a log, which is shown only if the command fails.
LOG := build/setup.log
quietly = mkdir -p build && { $(1); } >>$(LOG) 2>&1 \
	|| { tail -n 60 $(LOG); echo "The set-up failed. All of its output is in $(LOG)."; exit 1; } >&2

$(VENV)/.packages: pyproject.toml
	@rm -f $(LOG)
	@echo "Installing packages into $(VENV). The output goes to $(LOG)."
	@$(call quietly,test -x $(BIN)/python || $(PYTHON) -m venv $(VENV))
	@$(call quietly,$(BIN)/python -c 'import torch' 2>/dev/null || $(BIN)/pip install '$(TORCH)')
	@$(call quietly,$(BIN)/pip install 'setuptools>=70.1' ninja 'pybind11>=2.12' numpy)
	@echo "Compiling the kernels, which takes a few minutes."
	@$(call quietly,$(BIN)/pip install --no-build-isolation -e '.[$(EXTRAS)]')
	@touch $@ $(VENV)/.built

# The files' times are compared again here, as make read them before pip compiled the kernels.
SOURCES := setup.py $(filter csrc/%,$(NATIVE))
$(VENV)/.built: $(VENV)/.packages $(SOURCES)
	@test -e $@ && test -z "$$(find $(SOURCES) -newer $@)" || { echo "Compiling the kernels."; \
		$(call quietly,$(BIN)/python setup.py build_ext --inplace); }
	@touch $@

# The same binary under the oldest supported torch, with DGL 2.1.
test-old: build .venv-old/.packages
	PATH="$(abspath .venv-old/bin):$$PATH" .venv-old/bin/python -m pytest -q

.venv-old/.packages: tests/requirements-old.txt
	$(PYTHON) -m venv .venv-old
	.venv-old/bin/pip install -r $<
	touch $@
