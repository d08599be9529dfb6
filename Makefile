PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
EXTRAS ?= dev,reference
INSTALL = $(VENV)/bin/python -m pip install --quiet --no-compile
# Packages are installed uncompiled, which is quick, so Python must keep what it compiles: the tests start many processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: small test test-all lint reference fit accelerator

small: $(VENV)/.installed
	$(VENV)/bin/python -m experiments.zebra --config=configs/mix_099.py:small

test: lint
	$(VENV)/bin/python -m pytest -n 2 --dist worksteal -m "not slow"

test-all: lint
	$(VENV)/bin/python -m pytest -n 2 --dist worksteal

lint: $(VENV)/.tools
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

reference: $(VENV)/.installed
	$(VENV)/bin/python docs/reference/generate.py

# Compiles the papers' size for 8 H100s, and checks that it fits. It needs no GPU.
fit: $(VENV)/.installed
	$(INSTALL) --editable '.[cuda]'
	$(VENV)/bin/python -m benchmarks.fit

# Every run that the docs mark "not measured". It needs a GPU with 80 GB.
accelerator: $(VENV)/.installed
	$(INSTALL) --editable '.[cuda,dev]'
	PATH="$(abspath $(VENV))/bin:$$PATH" sh benchmarks/accelerator.sh

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: requirements.txt setup.py | $(VENV)/bin/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.tools: requirements.txt setup.py | $(VENV)/bin/python
	$(INSTALL) --editable '.[$(EXTRAS)]'
	touch $@ $(VENV)/.installed
