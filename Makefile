PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo quick test lint drill kills bench-gpu

install: .venv/.installed

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: install
	@$(BIN)/raytrain-ocr tune experiments/quickstart.yaml name=demo

PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup --max-worker-restart 0

quick: install
	$(PYTEST) -m 'not slow'

test: install
	$(PYTEST)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# DATA holds receipts/ and formulas/. On a CPU, add ARGS=--tiny. See benchmarks/README.md.
RAYTRAIN_OCR_PEERS ?= build/peers
export RAYTRAIN_OCR_PEERS
bench-gpu: install | $(RAYTRAIN_OCR_PEERS)
	$(BIN)/python benchmarks/gpu.py $(DATA) $(ARGS)

$(RAYTRAIN_OCR_PEERS): | install
	$(BIN)/pip install --quiet --no-deps --target $@ --requirement benchmarks/peers.txt

# Needs root, sshd, rsync and SeaweedFS; see docs/cluster.md.
drill: install
	.ci/sealed $(BIN)/python tests/drill/drill.py $(PARTS)

# Kills each command and runs it again. Needs root.
kills: install
	PYTHONPATH=tests .ci/sealed $(BIN)/python tests/drill/kills.py $(ARGS)
