# Settings: RUN=folder  MODEL="id ..."  STUDY=file  PAIRS=file  REMOTE=1  WORKERS=n  DISCLOSE="reason"  ARGS="other flags"
PYTHON ?= python3
BIN := .venv/bin
PATCHSTUDY := $(BIN)/patchstudy
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=2 --dist=loadfile
SMALL := HuggingFaceTB/SmolLM2-135M

# Users' text reaches the shell as one quoted word, and make does not expand it.
quote = '$(subst ','\'',$(1))'
given = $(if $(filter command line,$(origin $(1))),$(value $(1)))
flag = $(if $(call given,$(2)),$(1) $(call quote,$(call given,$(2))))
unexport RUN MODEL STUDY PAIRS WORKERS DISCLOSE
models = $(if $(shell test -d $(call quote,$(call given,MODEL)) && echo folder),$(call flag,--model,MODEL),\
	$(foreach name,$(call given,MODEL),--model $(call quote,$(name))))
where = $(call flag,--run,RUN) $(if $(filter-out 0,$(REMOTE)),--remote) $(call flag,--workers,WORKERS) $(call flag,--disclose,DISCLOSE)
flags = $(strip $(models) $(call flag,--study,STUDY) $(call flag,--pairs,PAIRS)) $(where) $(ARGS)
folder = $(call quote,$(or $(call given,RUN),runs/latest))

.NOTPARALLEL:
.PHONY: help install chain register dev-gate panel address surprisal check confirm explore map circuit report audit export notebook \
	agreement garden-path ioi-circuit demo rehearse test test-slow lint test-remote test-gpu test-pages bench docs

help:
	@echo 'Try:      make agreement, make garden-path, make ioi-circuit, make demo, make rehearse'
	@echo 'Run:      make check, register, dev-gate, confirm, explore, map, circuit, panel, address, surprisal'
	@echo 'Read:     make report, notebook, audit, export, docs'
	@echo 'Develop:  make test, test-slow, test-remote, test-gpu, test-pages, bench'
	@sed -n '1s/^# //p' Makefile

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: set PYTHON=")'
	@$(PYTHON) -c 'import platform, sys; version, _, chip = platform.mac_ver(); \
		not version or (chip == "arm64" and int(version.split(".")[0]) >= 14) or \
		sys.exit("PyTorch and netCDF4 need macOS 14 or later on Apple silicon, and an arm64 Python.")'
	@echo 'Installing into .venv, which takes a few minutes the first time'
	@$(PYTHON) -m venv .venv
	@$(PIP) --editable .
	@mkdir -p build/typing/patchstudy
	@for name in study traces analysis; do ln -sfn ../../../$$name build/typing/patchstudy/$$name; done
	@touch $@

.venv/.with-%: .venv/.installed
	$(PIP) --editable '.[$*]'
	@touch $@

# Each target's commands. Those of all the targets that are asked for form one chain, which keeps to its own run.
STAGES := register dev-gate panel address surprisal check confirm explore map circuit
READERS := report audit export
TARGETS := $(STAGES) $(READERS) agreement garden-path ioi-circuit demo rehearse
asked = $(filter $(TARGETS),$(MAKECMDGOALS))
agreement = dev-gate --study agreement $(flags) --then map $(where) --then confirm $(where) --then report
garden-path = dev-gate --study garden-path $(flags) --then map $(where) --then confirm $(where) --then report
ioi-circuit = dev-gate --study ioi $(flags) --then circuit $(where) --then confirm --circuit 324 $(where) --then report
demo = dev-gate $(if $(call given,MODEL),,--model $(SMALL)) $(flags) --then explore $(where) --then report
rehearse = dev-gate --model rehearsal $(where) --then confirm $(where)
commands = $(if $(filter $(1),$(STAGES)),$(1) $(flags),$(if $(filter $(1),$(READERS)),$(1) $(folder) $(ARGS),$($(1))))

$(TARGETS): chain
	@:

chain: install
	@$(PATCHSTUDY) $(call commands,$(firstword $(asked))) \
		$(foreach target,$(wordlist 2,99,$(asked)),--then $(call commands,$(target)))

# Copies, so that your edits and outputs stay out of the repository. With RUN=, it opens the one that reads a run.
notebook: .venv/.with-notebook
	@mkdir -p runs
	@for name in study results; do test -e runs/$$name.ipynb || cp docs/$$name.ipynb runs; done
	PATCHSTUDY_RUN=$(folder) PATCHSTUDY_HOME="$$PWD" \
		$(BIN)/jupyter lab runs/$(if $(call given,RUN),results,study).ipynb $(ARGS)

test: lint
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: .venv/.with-test
	$(PYTEST) -m slow $(ARGS)

lint: .venv/.with-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPYPATH=build/typing $(BIN)/mypy -p patchstudy
	PYTHONPATH=build/typing $(BIN)/lint-imports --no-cache

test-remote: .venv/.with-test
	bash tests/remote/run.sh $(ARGS)

test-gpu: .venv/.with-test
	$(BIN)/pytest tests/gpu $(ARGS)
	@if $(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then \
		for precision in float32 bfloat16; do $(BIN)/python -m benchmarks --model gemma-12b-shape --tree-only \
			--precision $$precision $(call flag,--blocks,BLOCKS) || exit; done; \
	else echo 'The Gemma-12B-shaped stage is not timed: there is no CUDA device here.'; fi

test-pages: .venv/.with-test
	$(BIN)/pytest tests/pages $(ARGS)

docs: .venv/.with-docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build
	@echo 'Open build/site/start.html'

# PEERS=1 adds TransformerLens, minicons and pyvene, in an environment of their own since the first pins an older transformers.
bench: $(if $(PEERS),build/peers/.installed,install)
	$(if $(PEERS),build/peers,.venv)/bin/python -m benchmarks $(call flag,--model,MODEL) $(ARGS)

build/peers/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv build/peers
	build/peers/bin/pip install --quiet --constraint constraints.txt --editable '.[peers]'
	@touch $@
