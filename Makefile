PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
RUNNABLE := $(VENV)/runnable
INSTALLED := $(VENV)/installed
FOLDERS := agent allocator cli client frameworks local master model simulator store wire workqueue
TREE := build/tree

.PHONY: install install-recipes demo test simulate bench lint format stubs check-stubs promise tree clean

install: $(INSTALLED)

$(RUNNABLE): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(INSTALLED): $(RUNNABLE)
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@

# PyTorch and Ray are large, so `make test` does not install them.
install-recipes: $(INSTALLED)
	$(BIN)/pip install --quiet --editable '.[recipes]'

demo: $(RUNNABLE)
	$(BIN)/evenhand demo

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 3 --dist worksteal --quiet

simulate: $(INSTALLED)
	$(BIN)/python -m tests.simulation --seeds 10000

bench: $(RUNNABLE)
	$(BIN)/python -m benchmarks

lint: $(INSTALLED) tree check-stubs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --package evenhand --package benchmarks
	cd $(TREE) && "$(CURDIR)/$(BIN)/lint-imports" --no-cache --config "$(CURDIR)/pyproject.toml"
	$(BIN)/buf lint proto
	$(BIN)/python -m tests.compatibility check-protobuf

# Records the .proto files as they are now, for a release. See docs/compatibility.md.
promise: $(INSTALLED)
	$(BIN)/python -m tests.compatibility record

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# mypy, import-linter and editors do not follow the folder mapping in pyproject.toml; links give them the same shape.
tree:
	@mkdir -p $(TREE)/evenhand
	@touch $(TREE)/evenhand/__init__.py
	@for folder in $(FOLDERS); do ln -sfn ../../../$$folder $(TREE)/evenhand/$$folder; done
	@ln -sfn ../../../proto/evenhand/v1 $(TREE)/evenhand/v1

generate = PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m grpc_tools.protoc --proto_path=proto \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1) proto/evenhand/v1/*.proto

stubs: $(INSTALLED)
	$(call generate,proto)

check-stubs: $(INSTALLED)
	@rm -rf build/stubs && mkdir -p build/stubs
	@$(call generate,build/stubs)
	diff -r -x '*.proto' -x __init__.py -x py.typed -x __pycache__ build/stubs/evenhand/v1 proto/evenhand/v1

clean:
	rm -rf $(VENV) build dist *.egg-info
