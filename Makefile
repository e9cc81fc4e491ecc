PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint drill

install: .venv/.installed

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: install
	@$(BIN)/raytrain-ocr tune experiments/quickstart.yaml name=demo

test: install
	$(BIN)/pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs root, sshd, rsync and SeaweedFS; see docs/cluster.md.
drill: install
	.ci/sealed $(BIN)/python tests/drill/drill.py $(PARTS)
