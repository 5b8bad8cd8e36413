# Each target sets up what it needs in .venv. It takes Python 3.11 or newer.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test types unit docs bench gpu

install: .venv/installed

demo: .venv/installed
	$(BIN)/fewlabel demo --out runs/demo

test: .venv/installed-dev
	$(BIN)/ruff check src tests benchmarks
	$(BIN)/ruff format --check src tests benchmarks
	$(BIN)/lint-imports
	$(MAKE) --no-print-directory --jobs 2 types unit

# mypy uses one core, so `test` runs it beside pytest.
types: .venv/installed-dev
	$(BIN)/mypy

unit: .venv/installed-dev
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist loadgroup

# The manual, as site/index.html.
docs: .venv/installed-dev
	$(BIN)/mkdocs build --strict

# Our speed beside lightly's, as runs/bench/speed.json and speed.png.
bench: .venv/installed-dev
	$(BIN)/python benchmarks/speed.py

gpu: .venv/installed-dev
	$(BIN)/python -c "import torch, sys; torch.cuda.is_available() or sys.exit('No CUDA GPU here.')"
	$(BIN)/pytest -q tests/test_fast_paths.py tests/test_contract.py
	$(BIN)/python benchmarks/speed.py --batch-size 192 --out runs/bench-gpu

$(BIN)/python:
	$(PYTHON) -m venv .venv

# With no GPU, PyTorch's CPU build saves 4 GB, if one of pip's sources has it. timm needs torchvision,
# which works only beside its own build of torch, so that is the one to look for.
.venv/installed: pyproject.toml | $(BIN)/python
	if ! nvidia-smi >/dev/null 2>&1; then \
		cpu=$$($(BIN)/python -m pip index versions torchvision 2>/dev/null | grep -o '[0-9.]*+cpu' | head -n 1); \
		if [ -n "$$cpu" ]; then $(BIN)/python -m pip install "torchvision==$$cpu"; fi; \
	fi
	$(BIN)/python -m pip install --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@ .venv/installed
