# Every target sets up .venv and builds what it needs. Only Rust, Python 3.11+ and a C compiler must be there.

PYTHON ?= python3
BIN := .venv/bin
SHARED := ../shared
SOURCES := Cargo.toml Cargo.lock pyproject.toml \
	$(shell find actors compiler config host ops python runtime storage workers -type f \
		-not -path '*/tests/*' -not -path 'python/stoker/*' \( -path '*/src/*' -o -name '*.rs' -o -name '*.toml' \))

export VIRTUAL_ENV := $(CURDIR)/.venv
export PATH := $(VIRTUAL_ENV)/bin:$(PATH)
export PYO3_PYTHON := $(VIRTUAL_ENV)/bin/python
export MATURIN_NO_MISSING_BUILD_BACKEND_WARNING := 1

.PHONY: demo test test-matrix test-packages test-cuda test-pretrained fuzz soak bench build shared-tools fleet clean
.PHONY: lint lint-rust lint-python

demo: build
	$(BIN)/python examples/train_gpt2.py

# Cargo's tests that embed Python must be able to find its library.
test: build
	LD_LIBRARY_PATH="$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_config_var("LIBDIR"))'):$$LD_LIBRARY_PATH" \
		cargo test --locked --workspace --exclude stoker-python --features stoker-cli/tls -- $(CARGO_TEST_FLAGS)
	$(BIN)/pytest -q

test-matrix: build
	$(BIN)/python ops/matrix.py $(ARGS)

test-packages: .venv/tools.stamp
	$(BIN)/python ops/packaging/check.py

# Downloads GPT-2 from the Hugging Face hub.
test-pretrained: build
	$(BIN)/python -m pip install --quiet --disable-pip-version-check accelerate
	$(BIN)/pytest -q tests/pretrained/check_gpt2.py

fuzz: build
	cargo build --locked -p fuzz-decoders
	PYTHONPATH=tests $(BIN)/python -m fuzz --minutes $(or $(MINUTES),5) $(ARGS)

soak: build
	PATH="$$PATH:$(CURDIR)/.tools/bin" $(BIN)/python tests/soak/run.py --minutes $(or $(MINUTES),5) $(ARGS)

# With WHEEL=<file> it needs no Rust. Cargo gets the same flags as above, so that it reuses that build.
test-cuda: $(if $(WHEEL),.venv/tools.stamp,build) $(if $(wildcard $(SHARED)/bench),shared-tools)
ifdef WHEEL
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --force-reinstall --no-deps $(WHEEL)
	rm -f .venv/build.stamp
else
	cargo test --locked --workspace --exclude stoker-python --features stoker-cli/tls --test cuda
endif
	$(BIN)/python tests/cuda/run.py $(ARGS)

lint: lint-rust lint-python

lint-rust: | $(BIN)/python
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets --features stoker-cli/tls -- -D warnings

lint-python: .venv/tools.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: build shared-tools
	$(BIN)/python $(SHARED)/bench/run.py --json target/bench.json $(ARGS)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check matplotlib
	$(BIN)/python benchmarks/chart.py target/bench.json docs/speed.svg

fleet: build
	PATH="$$PATH:$(CURDIR)/.tools/bin" $(BIN)/python ops/fleet.py

build: .venv/build.stamp

shared-tools: .venv/shared.stamp

clean:
	cargo clean
	rm -f .venv/build.stamp python/stoker/_native.*so

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/tools.stamp: requirements-dev.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -r $<
	touch $@

.venv/shared.stamp: $(SHARED)/requirements.txt .venv/tools.stamp
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -r $<
	touch $@

# The package is installed in place, so its Python files need no rebuild.
.venv/build.stamp: .venv/tools.stamp $(SOURCES)
	$(BIN)/maturin develop --release --locked
	touch $@
