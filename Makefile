PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
CONDA ?= $(or $(shell command -v micromamba || command -v mamba || command -v conda),$(error This needs micromamba, mamba or conda))
FROM_CONDA_FORGE = $(CONDA) create --yes --quiet --override-channels --channel conda-forge --prefix
OLDEST ?= $(abspath build/oldest)
PYTHON_VERSION ?= $(shell $(PYTHON) -c "import sys; print(*sys.version_info[:2], sep='.')")
WHEEL_TOOLS = $(abspath build/wheel-$(PYTHON_VERSION))
MACHINE = $(shell uname -m)
# Two files at a time, in the order that tests/conftest.py gives them.
BY_FILE := --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: setup tools demo test test-quick test-oldest test-gpu test-cuda fuzz lint docs wheel bench bench-against bench-gpu

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml $(wildcard csrc/*)
	$(PYTHON) -m venv .venv
	rm -f raydl/_native.*.so  # Or a failed build would leave the old one in use.
	$(BIN)/pip install --editable ".[dev,docs]"
	touch $@

tools: setup
	@$(BIN)/python -m testbed.programs

demo: setup
	$(BIN)/python -m examples.demo $(if $(DATA),--data "$(DATA)") $(ARGS)

# WRAPPER is a command that the tests run under, once everything is installed.
test: tools
	@$(BIN)/python -m compileall -q raydl examples testbed tests
	$(WRAPPER) $(BIN)/python -m pytest $(BY_FILE) $(ARGS)

test-quick: tools
	$(WRAPPER) $(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m "not ray" $(ARGS)

# The versions are the lower bounds in pyproject.toml. uv finds old packages that fit far sooner.
$(OLDEST)/installed: pyproject.toml $(wildcard csrc/*)
	test -x $(OLDEST)/bin/python || $(FROM_CONDA_FORGE) $(OLDEST) python=3.10 pip
	$(OLDEST)/bin/python -m pip install --quiet uv
	$(OLDEST)/bin/python -m testbed.oldest > $(OLDEST)/constraints.txt
	$(OLDEST)/bin/python -m uv pip install --compile-bytecode --constraint $(OLDEST)/constraints.txt --editable ".[dev]"
	touch $@

test-oldest: $(OLDEST)/installed
	@$(OLDEST)/bin/python -m testbed.programs
	@$(OLDEST)/bin/python -m compileall -q raydl examples testbed tests
	$(WRAPPER) $(OLDEST)/bin/python -m pytest $(BY_FILE) $(ARGS)

test-gpu: setup
	@$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch sees no GPU.')"
	$(BIN)/python -m pytest -m gpu $(ARGS)

# It needs only torch, NumPy and pytest, so it installs nothing.
test-cuda:
	$(PYTHON) -m pytest --noconftest -p no:cacheprovider tests/cuda $(ARGS)
	$(PYTHON) -m benchmarks.cuda

fuzz: setup
	FUZZ_CASES=$(or $(CASES),200000) FUZZ_SEED=$(or $(SEED),$$(date +%s)) $(BIN)/python -m pytest tests/imaging/test_fuzzing.py tests/formats/test_tfrecord_blocks.py $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# MkDocs formats signatures with the ruff that it finds on the PATH.
docs: setup
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/mkdocs build --strict

# conda-forge's compiler links against glibc 2.28, however new this machine's is.
$(WHEEL_TOOLS)/installed:
	$(FROM_CONDA_FORGE) $(WHEEL_TOOLS) python=$(PYTHON_VERSION) pip gxx sysroot_linux-$(MACHINE:x86_64=64)=2.28
	$(WHEEL_TOOLS)/bin/python -m pip install --quiet auditwheel patchelf wheel
	touch $@

# The compiler records its own library folder, which patchelf takes out. auditwheel refuses a wheel
# that needs newer system libraries.
wheel: export PATH := $(WHEEL_TOOLS)/bin:$(PATH)
wheel: $(WHEEL_TOOLS)/installed
	rm -rf build/wheel
	CXX=g++ LDFLAGS="-static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL" \
	python -m pip wheel --no-deps --wheel-dir build/wheel .
	wheel unpack --dest build/wheel build/wheel/*.whl
	patchelf --remove-rpath build/wheel/*/raydl/_native.*.so
	wheel pack --dest-dir build/wheel build/wheel/*/
	auditwheel repair --plat manylinux_2_28_$(MACHINE) --only-plat --wheel-dir dist build/wheel/*.whl

# torchcodec needs the libraries of FFmpeg, from the system or from where `tools` puts them.
bench: tools
	@$(BIN)/pip show --quiet zephon 2>/dev/null || $(BIN)/pip install --editable ".[bench]"
	@# Its own requirements pin an older NumPy and Transformers, which its shards do not need.
	@$(BIN)/pip show --quiet mosaicml-streaming 2>/dev/null || $(BIN)/pip install --no-deps \
		mosaicml-streaming brotli catalogue cramjam python-snappy zstd
	@$(BIN)/python -m compileall -q raydl
	LD_LIBRARY_PATH="$${LD_LIBRARY_PATH:+$$LD_LIBRARY_PATH:}$(abspath .venv/tools/lib)" \
	$(BIN)/python -m benchmarks $(if $(DATA),--data "$(DATA)") $(ARGS)

bench-against: setup
	@$(BIN)/python -m compileall -q raydl
	$(BIN)/python -m benchmarks.regression $(REF) $(if $(DATA),--data "$(DATA)") $(ARGS)

bench-gpu: setup
	$(BIN)/python -m benchmarks.gpu $(if $(DATA),--data "$(DATA)") $(ARGS)
