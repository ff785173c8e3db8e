PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# Many tests wait on a server or a timer, so there are more workers than cores.
PYTEST := $(BIN)/pytest -q -n 4 --dist worksteal
# The tests start many processes, and each would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo demo-ui test lint test-backends test-browser test-frameworks test-install test-llama test-ollama test-servers test-versions bench soak pins

setup: $(READY)

demo: $(READY)
	$(BIN)/trajeval diagnose examples/refund_agent/trace.jsonl

# Serves the page on an example with several issues, until Ctrl-C. Each start begins afresh.
demo-ui: $(READY)
	rm -rf .venv/demo && mkdir .venv/demo
	$(BIN)/python -m examples.support_desk.agent .venv/demo/spans.jsonl
	$(BIN)/trajeval diagnose .venv/demo/spans.jsonl --policy examples/support_desk/policy.yaml --store .venv/demo/store >/dev/null
	$(BIN)/trajeval ui .venv/demo/store

test: $(READY)
	$(PYTEST)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs Go.
test-backends: $(READY)
	scripts/build-backends
	$(PYTEST) -m backends

# Needs Chromium on the PATH.
test-browser: $(READY)
	$(PYTEST) --dist loadfile -m browser tests/ui/browser

test-frameworks: $(READY)
	scripts/test-frameworks

test-install: $(READY)
	$(PYTEST) -m install

# Needs micromamba.
test-llama: $(READY)
	scripts/test-llama

# Needs micromamba.
test-ollama: $(READY)
	scripts/test-ollama

# A real Phoenix and a real MLflow. Needs Linux, `unshare`, `ip` and Chromium.
test-servers: $(READY)
	$(BIN)/python -m tests.support.servers $(BIN)/pytest -q -m servers tests/servers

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
	test -x $(BIN)/uv || $(BIN)/python -m pip install -q --disable-pip-version-check -c constraints.txt uv
	$(BIN)/uv pip install -q --python $(BIN)/python -c constraints.txt -e '.[dev]'
	touch $@
