PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: serve test test-slow test-clients test-unit gpu lint install

# Serve installs HAProxy on Linux only. Elsewhere, the same file runs without it.
SERVE_CONFIG := $(if $(filter Linux,$(shell uname)),serve_config.yaml,$(VENV)/serve_config.yaml)

serve: export APPELLATE_ONLY = $(ONLY)
serve: install $(SERVE_CONFIG)
	$(BIN)/serve run $(SERVE_CONFIG)

test: install
	$(BIN)/pytest -m "not slow and not clients"

# These start clusters of their own, to redeploy, break, move and scale replicas.
test-slow: install
	$(BIN)/pytest -m slow

# LiteLLM, LangChain and LlamaIndex, against a real service.
test-clients: install $(VENV)/clients/.installed
	CLIENTS_PYTHON=$(abspath $(VENV))/clients/bin/python $(BIN)/pytest tests/frameworks

$(VENV)/clients/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)/clients
	$(PYTHON) -c 'import tomllib; print(*tomllib.load(open("$<", "rb"))["project"]["optional-dependencies"]["clients"])' \
	  | xargs $(VENV)/clients/bin/pip install --no-compile
	touch $@

# These start no Ray and download nothing.
test-unit: install
	HF_HUB_OFFLINE=1 $(BIN)/pytest tests/unit -m "not hub"

# For a machine with a GPU. It uses the packages of PYTHON as they are, and needs neither Ray nor downloads.
gpu:
	$(PYTHON) -m pytest tests/models -m "gpu and not hub"
	$(PYTHON) -m benchmarks.gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/serve_config.yaml: serve_config.yaml $(VENV)/.installed
	grep -v HA_PROXY $< > $@

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	touch $@
