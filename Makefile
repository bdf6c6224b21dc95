# Each target is one line over a command; ARGS passes further options to it.
PYTHON ?= python3
DATASET ?= demo
DATA ?= data
RECIPE ?= demo
SHARDS ?= out/demo
JOB ?= pipeline
BIN := .venv/bin

# Single-quotes a variable for the shell, so that a path stays a path whatever it contains.
quote = '$(subst ','\'',$(value $(1)))'
option = $(if $(value $(2)),$(1) $(call quote,$(2)))
unexport DATASET DATA OUT RECIPE SHARDS

PIPELINE_OPTIONS = $(call option,--data,DATA) $(call option,--out,OUT) $(ARGS)
TRAIN = train $(call quote,RECIPE) --shards $(call quote,SHARDS) $(call option,--out,OUT) $(ARGS)
SLURM_OPTIONS = $(call option,--partition,PARTITION) $(call option,--account,ACCOUNT) \
	$(call option,--nodes,NODES) $(call option,--gpus-per-node,GPUS) $(call option,--time,TIME) \
	$(if $(PARTS),--array 1-$(PARTS)) $(SBATCH_ARGS)
COMMAND ?= $(if $(filter trainer,$(JOB)),$(TRAIN),captions $(call quote,DATASET) $(PIPELINE_OPTIONS))

.PHONY: data captions shards corpus-clusters fetch train submit install test lint bench

captions shards: .venv/installed
	$(BIN)/ovd-pipeline $@ $(call quote,DATASET) $(PIPELINE_OPTIONS)

data: .venv/installed
	$(BIN)/ovd-pipeline download $(call quote,DATASET) $(call option,--data,DATA) $(ARGS)

corpus-clusters: .venv/installed
	$(BIN)/ovd-pipeline $@ $(PIPELINE_OPTIONS)

fetch: .venv/installed
	$(if $(filter trainer,$(JOB)),$(BIN)/ovd-trainer fetch $(call quote,RECIPE),$(BIN)/ovd-pipeline fetch $(call quote,DATASET)) $(ARGS)

train: .venv/installed $(if $(filter out/demo,$(value SHARDS)),out/demo/manifest.json)
	$(BIN)/ovd-trainer $(TRAIN)

submit: .venv/installed
	sbatch $(SLURM_OPTIONS) manifests/clusters/$(JOB).sbatch $(COMMAND)

install: .venv/installed-dev

test: install
	$(BIN)/pytest $(ARGS)

lint: install
	$(BIN)/ruff check . && $(BIN)/ruff format --check . && $(BIN)/mypy && $(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks $(call option,--data,DATA) $(ARGS)

out/demo/manifest.json: | .venv/installed
	$(BIN)/ovd-pipeline captions demo

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv && $(BIN)/pip install -e . && touch $@

.venv/installed-dev: pyproject.toml
	$(PYTHON) -m venv .venv && $(BIN)/pip install -e '.[dev]' && touch .venv/installed $@
