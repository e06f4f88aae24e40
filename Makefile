PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: setup tools demo test test-quick test-gpu test-cuda fuzz lint docs bench bench-against bench-gpu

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
	@$(BIN)/python -m compileall -q raydl examples tests
	$(WRAPPER) $(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

test-quick: tools
	$(WRAPPER) $(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m "not ray" $(ARGS)

test-gpu: setup
	@$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch sees no GPU.')"
	$(BIN)/python -m pytest -m gpu $(ARGS)

# It needs only torch, NumPy and pytest, so it installs nothing.
test-cuda:
	$(PYTHON) -m pytest --noconftest -p no:cacheprovider tests/cuda $(ARGS)
	$(PYTHON) -m benchmarks.cuda

fuzz: setup
	FUZZ_CASES=$(or $(CASES),200000) FUZZ_SEED=$(or $(SEED),$$(date +%s)) $(BIN)/python -m pytest tests/imaging/test_fuzzing.py $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# MkDocs formats signatures with the ruff that it finds on the PATH.
docs: setup
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/mkdocs build --strict

# torchcodec needs the libraries of FFmpeg, from the system or from where `tools` puts them.
bench: tools
	@$(BIN)/pip show --quiet torchcodec 2>/dev/null || $(BIN)/pip install --editable ".[bench]"
	@$(BIN)/python -m compileall -q raydl
	LD_LIBRARY_PATH="$${LD_LIBRARY_PATH:+$$LD_LIBRARY_PATH:}$(abspath .venv/tools/lib)" \
	$(BIN)/python -m benchmarks $(if $(DATA),--data "$(DATA)") $(ARGS)

bench-against: setup
	@$(BIN)/python -m compileall -q raydl
	$(BIN)/python -m benchmarks.regression $(REF) $(if $(DATA),--data "$(DATA)") $(ARGS)

bench-gpu: setup
	$(BIN)/python -m benchmarks.gpu $(if $(DATA),--data "$(DATA)") $(ARGS)
