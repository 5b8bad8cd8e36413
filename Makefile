# Each target sets up what it needs in .venv. It takes Python 3.11 or newer.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test types unit docs bench bundle gpu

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

# For a GPU node with no network: the project and its wheels, as dist/fewlabel-gpu.tar.gz.
# If the node has another Python, add for example OPTIONS="--python-version 3.12".
bundle: .venv/installed-dev
	rm -rf wheels
	$(BIN)/python benchmarks/bundle.py wheels $(OPTIONS)
	mkdir -p dist
	git ls-files | tar --create --gzip --file dist/fewlabel-gpu.tar.gz --files-from - wheels

# It uses the node's own Python and torch, and writes runs/gpu/gpu.json.
gpu:
	test -d wheels || $(MAKE) bundle OPTIONS=
	$(PYTHON) -m pip install --quiet --no-index --no-deps --upgrade --target runs/gpu/site wheels/*.whl
	PYTHONPATH=$(CURDIR)/src:$(CURDIR)/runs/gpu/site $(PYTHON) benchmarks/gpu.py runs/gpu $(OPTIONS)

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
