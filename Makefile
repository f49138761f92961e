# Each target does its own set-up, in .venv/ and build/. If $(PYTHON) already has torch, the environment
# borrows its packages, and needs the network only for those that are missing.
PYTHON ?= python3
CMAKE_FLAGS ?=
PYTEST_FLAGS ?=

VENV := $(CURDIR)/.venv
PY := $(VENV)/bin/python
export PATH := $(VENV)/bin:$(PATH)

CXX_FILES := $(shell find examples include src tests -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu')

.PHONY: demo test sanitize cuda12 wheel bench lint format build compile clean
.NOTPARALLEL:

demo: build
	$(PY) -m braid_attn demo

bench: build
	$(PY) -m braid_attn bench

test: override CMAKE_FLAGS += -DBRAID_TESTS=ON
test: $(VENV)/test.stamp build
	ctest --test-dir build --output-on-failure --no-tests=error
	$(PY) -m pytest $(PYTEST_FLAGS)

SANITIZERS := -O1 -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS
sanitize: $(VENV)/build.stamp
	cmake -S . -B build/sanitize -G Ninja -DBRAID_CUDA=OFF -DBRAID_TESTS=ON -DCMAKE_BUILD_TYPE=Debug \
	  "-DCMAKE_CXX_FLAGS=$(SANITIZERS)" $(CMAKE_FLAGS)
	cmake --build build/sanitize
	ctest --test-dir build/sanitize --output-on-failure --no-tests=error

# Compiles the Hopper forward kernel with an older nvcc, whose ptxas serialises wgmma more readily.
CUDA12 := $(CURDIR)/build/cuda12
cuda12: $(VENV)/build.stamp $(CUDA12)/toolkit
	cmake -S . -B $(CUDA12) -G Ninja -DBRAID_CUDA_ARCHITECTURES=90 -DCMAKE_CUDA_COMPILER=$(CUDA12)/toolkit/bin/nvcc \
	  -DCUDAToolkit_ROOT=$(CUDA12)/toolkit -DBRAID_HIGHWAY=OFF
	cmake --build $(CUDA12) --target braid_sm90_BFloat16

FROM_CONDA_FORGE = micromamba create --yes --quiet --prefix $@ --override-channels --channel conda-forge
$(CUDA12)/toolkit:
	$(FROM_CONDA_FORGE) cuda-nvcc-impl=12.6

# Builds the sdist, and from it one wheel for every Python and GPU, with compilers that target glibc 2.28.
WHEEL := $(CURDIR)/build/wheel
wheel: export BRAID_PORTABLE := 1
wheel: export BRAID_CUDA := ON
wheel: export BRAID_HIGHWAY := ON
wheel: export BRAID_CUDA_ARCHITECTURES ?= all
wheel: export CUDACXX := $(WHEEL)/toolkit/bin/nvcc
wheel: export CXX := $(WHEEL)/toolkit/bin/x86_64-conda-linux-gnu-g++
wheel: export CUDAHOSTCXX = $(CXX)
# Not libgcc too: exceptions pass to nanobind-backend, and two unwinders would abort.
wheel: export LDFLAGS := -static-libstdc++
wheel: $(VENV)/wheel.stamp $(WHEEL)/toolkit
	rm -rf $(WHEEL)/dist
	$(PY) -m build --outdir $(WHEEL)/dist
	auditwheel repair --plat manylinux_2_28_x86_64 --only-plat --wheel-dir dist $(WHEEL)/dist/*.whl
	cp $(WHEEL)/dist/*.tar.gz dist

$(WHEEL)/toolkit:
	$(FROM_CONDA_FORGE) gxx_linux-64=13 sysroot_linux-64=2.28 cuda-nvcc-impl=12.8 cuda-cudart-static=12.8

lint: override CMAKE_FLAGS += -DBRAID_TESTS=ON
lint: $(VENV)/lint.stamp build
	clang-format --dry-run --Werror $(CXX_FILES)
	ruff format --check
	ruff check
	mypy
	$(PY) tools/tidy.py build

format: $(VENV)/lint.stamp
	clang-format -i $(CXX_FILES)
	ruff check --select I --fix
	ruff format

build: $(VENV)/demo.stamp compile

# Puts the native module beside the Python sources, which the environment imports in place.
compile: $(VENV)/build.stamp
	cmake -S . -B build -G Ninja -DBRAID_PYTHON=ON -DPython_EXECUTABLE=$(PY) \
	  -DCMAKE_EXPORT_COMPILE_COMMANDS=ON $(CMAKE_FLAGS)
	cmake --build build
	cmake --install build --component python --prefix python

clean:
	rm -rf build $(VENV) python/braid_attn/_native*.so

$(PY):
	$(PYTHON) tools/make_venv.py $(VENV)

$(VENV)/%.stamp: requirements/%.txt | $(PY)
	$(PY) -m pip install --disable-pip-version-check --progress-bar off -r $<
	touch $@
