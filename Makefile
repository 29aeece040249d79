STACK ?= 2.14
VENV ?= .venv
PYTHON ?= python3
BIN := $(VENV)/bin

# fbgemm-gpu comes from packaging/cpu, which pins FBGEMM's CPU build and torch to the stack.
NEEDS_2.14 := "torchrec==1.9.*" "torch-tensorrt-rtx==2.14.*"
NEEDS_2.13 := "torchrec==1.8.*" "torch==2.13.0"
NEEDS_2.11 := "torchrec==1.6.1"
# Names the stack and this checkout, so that an environment made for another of either is brought up to date.
STAMP := $(VENV)/.recexport-$(STACK)-$(firstword $(shell pwd | cksum))

.PHONY: setup demo test test-core test-gpu sanitize lint bench

setup: $(STAMP)

$(STAMP): pyproject.toml packaging/cpu/setup.py Makefile
	@test -n '$(NEEDS_$(STACK))' || { echo 'STACK must be 2.14, 2.13 or 2.11'; exit 1; }
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	RECEXPORT_STACK=$(STACK) $(BIN)/python -m pip install ./packaging/cpu $(NEEDS_$(STACK)) -e ".[dev]"
	rm -f $(VENV)/.recexport-* && touch $@

demo: setup
	$(BIN)/python samples/demo.py

test: setup
	$(BIN)/python -m pytest -n 2 --dist loadfile

test-core: setup
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "not slow"

test-gpu: setup
	$(BIN)/python -m pytest -m gpu
	$(BIN)/python benchmarks/bench.py --device cuda --routes eager,fbgemm,recexport,recexport_inductor

# Python is not built with AddressSanitizer, so its runtime is preloaded, with libstdc++ for C++ exceptions.
sanitize: setup
	RECEXPORT_CXXFLAGS="-march=native -O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all" \
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	CXX=g++ ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
	$(BIN)/python -m pytest --capture=sys tests/passes/test_properties.py tests/backends/native/test_kernels.py

# mypy does not follow the mapping of folders to packages, so it reads a copy that is laid out as installed.
lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed
	cp -rp plugin build/typed/recexport && cp -rp ops decomps build/typed/recexport/
	$(BIN)/mypy build/typed/recexport

bench: setup
	$(BIN)/python benchmarks/bench.py $(ARGS)
