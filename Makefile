MAKEFLAGS += --no-print-directory
STACK ?= 2.14
VENV ?= .venv
PYTHON ?= python3
BIN := $(VENV)/bin

# fbgemm-gpu comes from packaging/cpu, which pins FBGEMM's CPU build, TorchRec and torch to the stack.
NEEDS_2.14 := "torch-tensorrt-rtx==2.14.*"
NEEDS_2.13 := "torch==2.13.0"
# Names the stack and this checkout, so that an environment made for another of either is brought up to date.
STAMP := $(VENV)/.recexport-$(STACK)-$(firstword $(shell pwd | cksum))

LIBRARY := ops/native/librecexport.so

.PHONY: setup demo triton serve test test-long test-core test-smoke gpu-kit gpu-rehearsal test-gpu test-arm sanitize fuzz lint bench bench-libraries

setup: $(STAMP) $(LIBRARY)

$(LIBRARY): ops/native/CMakeLists.txt $(wildcard ops/native/*/*.cpp ops/native/*/*.h) | $(STAMP)
	$(BIN)/python setup.py --quiet build_ext --inplace && touch $@

$(STAMP): pyproject.toml setup.py packaging/cpu/setup.py Makefile
	@test -n '$(filter 2.14 2.13 2.11,$(STACK))' || { echo 'STACK must be 2.14, 2.13 or 2.11'; exit 1; }
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	RECEXPORT_STACK=$(STACK) $(BIN)/python -m pip install ./packaging/cpu $(NEEDS_$(STACK)) -e ".[dev]"
	rm -f $(VENV)/.recexport-* && touch $@

demo: setup
	$(BIN)/python samples/demo.py

# NVIDIA's wheel of PyTriton holds Triton Inference Server 2.51. Its own needs would clash with ours, so it lies apart.
TRITON := build/triton/pytriton/tritonserver
triton: $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),$(TRITON)/backends/python/triton_python_backend_stub)

$(TRITON)/backends/python/triton_python_backend_stub: | $(STAMP)
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target build/triton nvidia-pytriton==0.7.0
	cp $(TRITON)/python_backend_stubs/$$($(BIN)/python -c "import sys; print(*sys.version_info[:2], sep='.')")/* $(@D)

serve: setup triton
	$(BIN)/python samples/triton_server.py

test: setup
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not (slow or exhaustive or kernels)"

# All that `test` leaves out. Triton chooses between its compiler and its interpreter as it is imported.
test-long: setup triton
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "(slow or exhaustive) and not kernels"
	TRITON_INTERPRET=1 $(BIN)/python -m pytest -n 2 -m kernels tests/backends/aoti/gpu

# For the older stacks.
test-core: setup
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not (slow or one_stack or kernels)" $(ARGS)

# For the oldest stack: what leans most on the private parts of torch and on Python's bytecode.
SMOKE := test_internals.py test_backports.py test_models.py $(addprefix capture/python/test_,bytecode.py handlers.py reach.py readings.py types.py) \
	capture/tracing/test_stock_entry_points.py \
	capture/sizes/test_any_size.py capture/sizes/test_floats.py backends/split/test_indices.py \
	backends/aoti/test_failing_operators.py files/test_formats.py::test_each_format_version_opens \
	capture/python/test_side_effects.py::test_state_that_a_later_call_reads_is_refused \
	dynamo/test_torch_compile.py::test_dynamos_private_entry_points_are_where_we_hook_them \
	dynamo/test_torch_compile.py::test_inductor_may_take_the_dense_part
test-smoke: setup
	$(BIN)/python -m pytest -n 2 --dist worksteal $(addprefix tests/,$(SMOKE))

KIT := build/gpu-kit
KIT_PYTHON ?= python3.12
KIT_PARTS := kernels routes models sanitizer race
KIT_WHEELS := --only-binary=:all: --python-version 3.12 --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64
# Runs each part with the Python $(1) and the options $(2), and fails at the end if any did.
each_part = failed=; for part in $(KIT_PARTS); do $(1) $(KIT)/run.py $$part $(2) || failed="$$failed $$part"; done; \
	test -z "$$failed" || { echo "Did not pass:$$failed"; exit 1; }

gpu-kit: setup
	rm -rf $(KIT) build/lib.* && mkdir -p $(KIT)/checks
	$(BIN)/python -m pip download --quiet --no-deps $(KIT_WHEELS) -d $(KIT)/wheels -r packaging/gpu/requirements.txt
	$(BIN)/python -m pip wheel --quiet --no-deps --no-build-isolation -w $(KIT)/wheels .
	tar -c --exclude __pycache__ --exclude formats tests benchmarks pyproject.toml | tar -x -C $(KIT)/checks
	cp packaging/gpu/run.py $(KIT)
	@size=$$(du -sm --apparent-size $(KIT) | cut -f1); echo "$(KIT) takes $$size MiB"; test $$size -lt 60

# Needs python3.12, the CUDA toolkit's headers, and a Linux that lets unshare take the network away.
gpu-rehearsal: KIT_PARTS += described
gpu-rehearsal: gpu-kit .venv-rehearsal/.torch
	$(call each_part,unshare --map-root-user --net .venv-rehearsal/bin/python,--device cpu --minutes 30 --out build/rehearsal)

.venv-rehearsal/.torch:
	$(KIT_PYTHON) -m venv .venv-rehearsal
	.venv-rehearsal/bin/python -m pip install torch==2.11.0 && touch $@

# In an environment of its own, with FBGEMM's CUDA build for the baselines. TensorRT is checked if it is added there.
test-gpu: gpu-kit .venv-gpu/.recexport
	$(call each_part,.venv-gpu/bin/python,--minutes 30 --out build/gpu-results)

.venv-gpu/.recexport: pyproject.toml setup.py
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/python -m pip install "torch==2.14.*" "fbgemm-gpu==1.9.*" "torchrec==1.9.*" -e ".[dev]" && touch $@

# Builds the library and its test programs in build/$(1), with the options $(2).
PACKAGES = $(shell $(BIN)/python -c "import sysconfig; print(sysconfig.get_path('platlib'))")
native = $(BIN)/cmake -S tests/ops/native -B build/$(1) -DCMAKE_BUILD_TYPE=None \
	"-DCMAKE_PREFIX_PATH=$(PACKAGES)/nlohmann_json" "-DZLIB_INCLUDE_DIR=$(PACKAGES)/cmeel.prefix/include" \
	"-DZLIB_LIBRARY=$(PACKAGES)/cmeel.prefix/lib64/libz.so" $(2) && $(BIN)/cmake --build build/$(1) -j 2
KERNEL_TESTS := $(addprefix tests/backends/native/test_,kernels.py tensorwise.py retrieval.py tokens.py dtypes.py \
	data_dependent.py definitions.py random.py) tests/passes/test_properties.py
CHECKED := -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all

# Python is not built with AddressSanitizer, so its runtime is preloaded, with libstdc++ for C++ exceptions.
sanitize: setup
	$(call native,address,-DCMAKE_CXX_COMPILER=g++ "-DCMAKE_CXX_FLAGS=$(CHECKED)")
	RECEXPORT_TEST_LIBRARY=$(CURDIR)/build/address/library/librecexport.so \
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:max_allocation_size_mb=1024 \
	$(BIN)/python -m pytest --capture=sys -m "not slow" $(KERNEL_TESTS) tests/ops/native tests/runtime/test_predictor.py \
	tests/backends/native/test_merge.py tests/files/test_overwriting.py tests/runtime/test_values.py
	$(call native,thread,-DCMAKE_CXX_COMPILER=g++ "-DCMAKE_CXX_FLAGS=-O1 -g1 -fsanitize=thread")
	RECEXPORT_TEST_REPLAY="setarch -R build/thread/replay" $(BIN)/python -m pytest $(wordlist 1,2,$(KERNEL_TESTS))

# Needs clang, with its runtime for the sanitizers.
SECONDS ?= 300
fuzz: setup
	$(call native,fuzz,-DFUZZ=ON -DCMAKE_CXX_COMPILER=clang++ \
	"-DCMAKE_CXX_FLAGS=$(CHECKED) -fsanitize=fuzzer-no-link -DFUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION")
	$(BIN)/python tests/support/wire.py build/fuzz/corpus
	cd build/fuzz && ASAN_OPTIONS=allocator_may_return_null=1:max_allocation_size_mb=256 \
	./fuzz corpus -max_total_time=$(SECONDS) -malloc_limit_mb=1000000 -rss_limit_mb=8192

# Needs Debian's g++-aarch64-linux-gnu and qemu-user.
test-arm: setup
	$(BIN)/python -m pip install --quiet --upgrade --target build/arm/zlib --no-deps --platform manylinux_2_28_aarch64 cmeel-zlib
	$(call native,arm,-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_FLAGS=-O3 \
	-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DZLIB_LIBRARY=$(CURDIR)/build/arm/zlib/cmeel.prefix/lib64/libz.so)
	RECEXPORT_TEST_REPLAY="qemu-aarch64 -L /usr/aarch64-linux-gnu build/arm/replay" \
	$(BIN)/python -m pytest -n 2 $(KERNEL_TESTS)

# mypy does not follow the mapping of folders to packages, so it reads a copy that is laid out as installed.
lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed
	cp -rp plugin build/typed/recexport && cp -rp ops decomps build/typed/recexport/
	$(BIN)/mypy build/typed/recexport

bench: setup
	$(BIN)/python benchmarks/bench.py $(ARGS)

# Their trainers' needs are installed only so that they import, and lie apart from ours.
bench-libraries: setup
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target build/libraries \
	torch-rechub==0.9.0 deepctr-torch==0.3.0 scikit-learn==1.7.2 scipy joblib threadpoolctl
	PYTHONPATH=build/libraries $(BIN)/python benchmarks/libraries.py $(ARGS)
