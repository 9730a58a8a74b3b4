# Every target sets up .venv and builds what it needs. Only Rust, Python 3.11+ and a C compiler must be there.

PYTHON ?= python3
BIN := .venv/bin
SOURCES := Cargo.toml Cargo.lock pyproject.toml \
	$(shell find actors compiler config host ops python runtime storage workers -type f \
		-not -path '*/tests/*' -not -path 'python/stoker/*' \( -path '*/src/*' -o -name '*.rs' -o -name '*.toml' \))

export VIRTUAL_ENV := $(CURDIR)/.venv
export PATH := $(VIRTUAL_ENV)/bin:$(PATH)
export PYO3_PYTHON := $(VIRTUAL_ENV)/bin/python
export MATURIN_NO_MISSING_BUILD_BACKEND_WARNING := 1

.PHONY: demo test test-conformance test-scenarios test-matrix test-packages test-cuda test-pretrained fuzz soak
.PHONY: test-architectures check-gpu bench bench-cuda-costs build libraries fleet clean lint lint-rust lint-python

demo: build
	$(BIN)/python examples/train_gpt2.py

# Cargo's tests that embed Python must be able to find its library.
test: build
	LD_LIBRARY_PATH="$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_config_var("LIBDIR"))'):$$LD_LIBRARY_PATH" \
		cargo test --locked --workspace --exclude stoker-python --features stoker-cli/tls -- $(CARGO_TEST_FLAGS)
	$(BIN)/pytest -q

test-conformance: build libraries
	$(BIN)/python tests/conformance/run.py $(or $(ARGS),--engine stoker-first)

# Some of these start valkey-server and jaeger-all-in-one.
test-scenarios: build libraries
	PATH="$$PATH:$(CURDIR)/.tools/bin" $(BIN)/pytest -q --confcutdir tests/scenarios tests/scenarios $(ARGS)

test-matrix: build
	$(BIN)/python ops/matrix.py $(ARGS)

test-packages: .venv/tools.stamp
	$(BIN)/python ops/packaging/check.py

test-architectures: build libraries
	$(BIN)/python -m pip install --quiet --disable-pip-version-check diffusers torch_geometric
	$(BIN)/python tests/architectures/run.py $(ARGS)

# Downloads GPT-2 from the Hugging Face hub.
test-pretrained: build libraries
	$(BIN)/pytest -q tests/pretrained/check_gpt2.py

fuzz: build
	cargo build --locked -p fuzz-decoders
	PYTHONPATH=tests $(BIN)/python -m fuzz --minutes $(or $(MINUTES),5) $(ARGS)

soak: build
	PATH="$$PATH:$(CURDIR)/.tools/bin" $(BIN)/python tests/soak/run.py --minutes $(or $(MINUTES),5) $(ARGS)

# With WHEEL=<file> it needs no Rust. Cargo gets the same flags as above, so that it reuses that build.
test-cuda: $(if $(WHEEL),.venv/tools.stamp,build) libraries
ifdef WHEEL
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --force-reinstall --no-deps $(WHEEL)
	rm -f .venv/build.stamp
else
	cargo test --locked --workspace --exclude stoker-python --features stoker-cli/tls --test cuda
	cargo build --locked -p cuda-survey
endif
	$(BIN)/python tests/cuda/run.py $(ARGS)

# For a machine with a GPU. With WHEEL=<file> it needs no Rust.
check-gpu: $(if $(WHEEL),.venv/tools.stamp,build) libraries
ifdef WHEEL
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --force-reinstall --no-deps $(WHEEL)
	rm -f .venv/build.stamp
endif
	$(BIN)/python tests/cuda/on_gpu.py target/gpu

lint: lint-rust lint-python

lint-rust: | $(BIN)/python
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets --features stoker-cli/tls -- -D warnings

lint-python: .venv/tools.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: build libraries
	$(BIN)/python benchmarks/run.py --json target/bench.json $(ARGS)
	$(BIN)/python benchmarks/chart.py target/bench.json docs/speed.svg

# It needs no GPU.
bench-cuda-costs: build libraries
	cargo build --locked -p cuda-survey
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps nvidia-cuda-nvdisasm
	$(BIN)/python benchmarks/gpu/costs.py $(ARGS)

fleet: build
	PATH="$$PATH:$(CURDIR)/.tools/bin" $(BIN)/python ops/fleet.py

build: .venv/build.stamp

libraries: .venv/libraries.stamp

clean:
	cargo clean
	rm -f .venv/build.stamp python/stoker/_native.*so

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/tools.stamp: requirements-dev.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -r $<
	touch $@

.venv/libraries.stamp: requirements-libraries.txt .venv/tools.stamp
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -r $<
	touch $@

# The package is installed in place, so its Python files need no rebuild.
.venv/build.stamp: .venv/tools.stamp $(SOURCES)
	$(BIN)/maturin develop --release --locked
	touch $@
