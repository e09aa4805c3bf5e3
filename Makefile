# Each target builds the environment that it needs, with plain Python 3.11+ and pip.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
AGUI_CLIENT := tests/server/agui
NPM := npm install --no-package-lock --no-audit --no-fund

# The console's tools need Node 22. `.ci/run` puts one in .cache, as Debian's is older.
CONSOLE := PATH="$(CURDIR)/.cache/node/bin:$$PATH" npm --prefix console

.PHONY: demo serve console test lint test-live test-versions chaos bench docs

demo: .venv-demo/installed
	.venv-demo/bin/turnlog demo

serve: .venv-demo/installed
	.venv-demo/bin/turnlog serve --samples --open

test: $(VENV)/installed $(AGUI_CLIENT)/node_modules .cache/mcp/node_modules .cache/conformance/node_modules .cache/web/node_modules
	$(BIN)/pytest -n 2 -rs $(ARGS)

console: console/node_modules
	$(CONSOLE) run --silent format
	$(CONSOLE) run --silent build

lint: $(VENV)/installed console/node_modules
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python console/openapi.py | $(CONSOLE) run --silent types
	$(CONSOLE) run --silent lint
	$(CONSOLE) run --silent check

test-live: $(VENV)/installed
	PYTHON=$(abspath $(BIN))/python scripts/live-model.sh

test-versions:
	scripts/test-versions.sh $(ARGS)

chaos: $(VENV)/installed
	$(BIN)/python -m chaos $(ARGS)

bench: $(VENV)/installed
	$(BIN)/python -m benchmarks $(ARGS)

docs: $(VENV)/installed
	$(BIN)/mkdocs build --strict

.venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable '.[server]'
	touch $@

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

console/node_modules: console/package-lock.json
	$(CONSOLE) ci --no-audit --no-fund
	touch $@

# Without npm, the tests that need the real AG-UI client or MCP server skip, and say so.
$(AGUI_CLIENT)/node_modules: $(AGUI_CLIENT)/package.json
	if command -v npm >/dev/null; then cd $(AGUI_CLIENT) && $(NPM) && touch node_modules; fi

.cache/mcp/node_modules:
	if command -v npm >/dev/null; then $(NPM) --prefix .cache/mcp @modelcontextprotocol/server-everything@2026.8.31; fi

.cache/conformance/node_modules:
	if command -v npm >/dev/null; then $(NPM) --prefix .cache/conformance @modelcontextprotocol/conformance@0.1.16; fi

# No install scripts, some of which report to their makers.
.cache/web/node_modules: tests/server/web/package.json
	mkdir -p .cache/web && cp $< .cache/web/
	if command -v npm >/dev/null; then cd .cache/web && $(NPM) --ignore-scripts && touch node_modules; fi
