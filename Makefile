# Each target installs what it lacks and builds what it needs. docs/development.md lists them.

JOBS ?= $(shell nproc)
PYTHON ?= python3
export PYTHON
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
export CTEST_PARALLEL_LEVEL := $(JOBS)
export ZERODRIFT_CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/zerodrift

VENV := .venv/bin
ORACLE_PYTHON := $(ZERODRIFT_CACHE)/oracle/bin/python
PYTEST := -m pytest --numprocesses $(JOBS) --maxprocesses 4
CPP_FILES = $(shell find bench examples include src tests tools -type f \
                \( -name '*.cc' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh' \))

# $(call build,PRESET,TARGET)
build = cmake --preset $(1) >/dev/null && cmake --build build/$(1) --target $(2)

.NOTPARALLEL:
.PHONY: build probe demo test test-cpp test-python check lint tidy format check-oracle check-asan \
        check-tsan check-cuda check-install check-packaging check-aarch64 check-tensor-cores \
        gpu-kit bench soak clean

build: setup-build
	$(call build,release,_engine)

demo: build
	$(VENV)/zerodrift demo

test: test-cpp test-python

test-cpp: setup-build
	$(call build,release,tests/cpp/all)
	ctest --preset release

# The extension through which Python tests see inside an update.
probe: build
	$(call build,release,engine_probe)

test-python: setup-test probe
	$(VENV)/python $(PYTEST) --dist worksteal tests/python

# The quickest checks come first.
check: lint test check-install check-oracle tidy check-asan check-tsan check-cuda

lint: setup-lint
	@echo clang-format && $(VENV)/clang-format --dry-run --Werror $(CPP_FILES)
	$(VENV)/ruff check
	$(VENV)/ruff format --check
	$(VENV)/mypy

tidy: setup-lint
	cmake --preset release >/dev/null
	$(VENV)/python tools/tidy.py --jobs $(JOBS) --cache $(ZERODRIFT_CACHE)/tidy

format: setup-lint
	@echo clang-format && $(VENV)/clang-format -i $(CPP_FILES)
	$(VENV)/ruff check --fix-only --select I
	$(VENV)/ruff format

# A file stays in one process, since its tests share their measurements.
check-oracle: setup-oracle probe
	PYTHONPATH=python $(ORACLE_PYTHON) $(PYTEST) --dist loadfile tests/oracle

check-asan check-tsan: check-%: setup-build
	$(call build,$*,tests/cpp/all)
	ctest --preset $*

check-cuda: setup-build
	tools/check_cuda.sh

gpu-kit: setup-build
	tools/gpu_kit/make.sh

check-tensor-cores: setup-build
	@test -d "$(VECTORS)" || { echo "check-tensor-cores: set VECTORS to a folder of measured cases" >&2; exit 2; }
	$(call build,release,zerodrift_tests)
	ZERODRIFT_VECTORS="$(VECTORS)" build/release/tests/cpp/zerodrift_tests --gtest_brief=1 \
	    --gtest_filter='MeasuredVectors.*:Mma.*'

check-install: build
	tools/check_install.sh

check-packaging: check-install
	tools/check_packaging.sh

check-aarch64: setup-aarch64
	$(call build,aarch64,zerodrift_tests)
	ctest --preset aarch64

# OpenBLAS chooses its own kernels here, whatever the environment says.
bench: setup-bench build
	$(call build,release,bench/all)
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(VENV)/python bench/run.py \
	    --peer-python $(ORACLE_PYTHON) --peer-blas $(ZERODRIFT_CACHE)/blas/lib/libopenblas.so.0 $(ARGS)

soak: build
	$(VENV)/python tools/soak.py $(ARGS)

clean:
	rm -rf build dist python/zerodrift/*.so tests/python/*.so .hypothesis .mypy_cache .pytest_cache .ruff_cache

setup-%:
	@tools/setup.sh $*
