PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SOURCE := kernels model pipeline shm tools workers
NATIVE := CMakeLists.txt kernels/headers.py $(shell find kernels shm -name '*.cpp' -o -name '*.h' -o -name 'headers.py')
FORMATTED := $(shell find kernels shm tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

# cuda12 or cuda13 if the NVIDIA driver runs that generation, else nothing. `make run CUDA=` leaves it out.
CUDA ?= $(shell nvidia-smi 2>/dev/null | sed -nE 's/.*CUDA (UMD )?Version: *([0-9]+).*/\2/p' \
	| awk '$$1 >= 13 { print "cuda13"; exit } $$1 == 12 { print "cuda12"; exit }')
comma := ,

.PHONY: run test lint

run: $(VENV)/installed-run-$(CUDA)
	$(BIN)/strata run --config strata.toml $(ARGS)

test: $(VENV)/installed-test+lint-$(CUDA)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

# mypy needs to see the folders under their installed name, so it gets a link named strata.
lint: $(VENV)/installed-test+lint-$(CUDA)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(BIN)/clang-format --dry-run --Werror $(FORMATTED)
	mkdir -p $(VENV)/typed && ln -sfn "$(CURDIR)" $(VENV)/typed/strata
	MYPYPATH=$(VENV)/typed $(BIN)/mypy $(SOURCE:%=-p strata.%)
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The install is editable, so it is redone only for new dependencies or native code. Tests and lint
# share one, since the types that lint checks come from the same packages.
$(VENV)/installed-%-$(CUDA): pyproject.toml $(NATIVE) | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".$(call extras,$(filter-out run,$(subst +, ,$*)) $(CUDA))"
	touch $@

extras = $(if $(strip $1),[$(subst $() ,$(comma),$(strip $1))])
