PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PROTOS := $(wildcard proto/slacktide/api/v1/*.proto)
PACKAGES := slacktide scheduler jobmanager rm nodeagent acquirer simulator
# Stubs refuse a grpcio or protobuf that is older than their generator, so this must not pass users' floors.
GENERATOR := grpcio-tools==1.66.2
PROTOC := $(VENV)/$(subst ==,-,$(GENERATOR))
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: bytecode install demo cluster cluster-replay cluster-down test speed hosts lint format stubs reference lock

install: $(VENV)/.run

demo: $(VENV)/.run
	$(BIN)/slacktide demo $(ARGS)

cluster: $(VENV)/.run
	@$(BIN)/python -m deploy.cluster up $(ARGS)

cluster-replay: $(VENV)/.run
	@$(BIN)/python -m deploy.cluster replay $(ARGS)

cluster-down: $(VENV)/.run
	@$(BIN)/python -m deploy.cluster down $(ARGS)

test: bytecode
	$(BIN)/pytest --numprocesses 3 $(or $(ARGS),-m "not slow")

speed: bytecode
	$(BIN)/python -m benchmarks.speed $(ARGS)

hosts: $(VENV)/.dev
	$(BIN)/python -m tests.emulator $(ARGS)

# As an install does. Where Python may not write it, each of thousands of processes would compile.
bytecode: $(VENV)/.dev
	@$(BIN)/python -m compileall -q $(PACKAGES)

lint: $(VENV)/.dev $(PROTOC)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(call generate,$$fresh) && \
	diff -r -x __init__.py -x __pycache__ "$$fresh/slacktide/api" slacktide/api || \
	{ echo "The stubs do not match proto/. Run: make stubs"; exit 1; }

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

stubs: $(VENV)/.dev $(PROTOC)
	$(call generate,.)

reference: $(VENV)/.dev
	$(BIN)/python -m tests.compatibility.reference

# Needs uv on the PATH.
lock:
	$(call pin,requirements/run.txt)
	$(call pin,requirements/dev.txt) --all-extras --group dev --constraints requirements/run.txt

generate = PATH="$(abspath $(BIN)):$$PATH" PYTHONPATH=$(PROTOC) $(BIN)/python -m grpc_tools.protoc -Iproto \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1) $(PROTOS)

pin = uv pip compile pyproject.toml --quiet --universal --python-version 3.11 --no-annotate \
	--custom-compile-command "make lock" --output-file $(1)

$(VENV)/.run: pyproject.toml requirements/run.txt
	$(PYTHON) -c 'import sys; sys.version_info < (3, 11) and sys.exit("Slacktide needs Python 3.11 or later. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --requirement requirements/run.txt
	$(INSTALL) --no-deps --editable .
	@touch $@

$(VENV)/.dev: $(VENV)/.run requirements/dev.txt
	$(INSTALL) --requirement requirements/dev.txt
	@touch $@

# Apart and alone, since it would hold protobuf back, which its compiler does not use.
$(PROTOC): | $(VENV)/.dev
	$(INSTALL) --no-deps --only-binary :all: --target $@ $(GENERATOR)
