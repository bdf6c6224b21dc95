# Each target is one line over a command; ARGS passes further options to it.
PYTHON ?= python3
DATASET ?= demo
DATA ?= data
BIN := .venv/bin

# Single-quotes a variable for the shell, so that a path stays a path whatever it contains.
quote = '$(subst ','\'',$(value $(1)))'
option = $(if $(value $(2)),$(1) $(call quote,$(2)))
OPTIONS = $(call option,--data,DATA) $(call option,--out,OUT) $(ARGS)

.PHONY: captions shards install test lint bench

captions shards: .venv/installed
	$(BIN)/ovd-pipeline $@ $(call quote,DATASET) $(OPTIONS)

install: .venv/installed-dev

test: install
	$(BIN)/pytest $(ARGS)

lint: install
	$(BIN)/ruff check . && $(BIN)/ruff format --check . && $(BIN)/mypy && $(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks $(call option,--data,DATA) $(ARGS)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv && $(BIN)/pip install -e . && touch $@

.venv/installed-dev: pyproject.toml
	$(PYTHON) -m venv .venv && $(BIN)/pip install -e '.[dev]' && touch .venv/installed $@
