PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# The tests start hundreds of processes, and each would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint test-backends test-browser test-frameworks test-install test-llama test-versions bench soak pins

demo: $(READY)
	$(BIN)/trajeval diagnose examples/refund_agent/trace.jsonl

test: $(READY)
	$(BIN)/pytest -q

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs Go.
test-backends: $(READY)
	scripts/build-backends
	$(BIN)/pytest -q -m backends

# Needs Chromium on the PATH.
test-browser: $(READY)
	$(BIN)/pytest -q -m browser

test-frameworks: $(READY)
	scripts/test-frameworks

test-install: $(READY)
	$(BIN)/pytest -q -m install

# Needs micromamba.
test-llama: $(READY)
	scripts/test-llama

# The lowest versions that pyproject.toml declares, and the newest Python. Needs micromamba.
test-versions: $(READY)
	scripts/test-versions

bench: $(READY)
	$(BIN)/python -m benchmarks

soak: $(READY)
	$(BIN)/python -m benchmarks.soak

pins: $(READY)
	$(BIN)/uv pip compile -q pyproject.toml --extra dev --universal --python-version 3.11 \
		--no-header --no-annotate -o constraints.txt

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q --disable-pip-version-check -c constraints.txt -e '.[dev]'
	touch $@
