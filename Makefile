PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := setup.py pyproject.toml constraints.txt $(shell find csrc -type f -not -path 'csrc/tests/*')
CORE := $(wildcard csrc/*/*.cpp)
# Packages are installed without compiling, so each new process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test lint sanitize

install: $(VENV)/.installed

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --no-compile --constraint constraints.txt --editable .
	touch $@

$(VENV)/.dev-installed: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $(VENV)/.installed $@

demo: install
	$(BIN)/fast-trainer import synthetic:arxiv --out runs/demo-data --overwrite
	$(BIN)/fast-trainer train runs/demo-data --out runs/demo --overwrite --fanouts 10,5 --hidden 64 --epochs 3

test: $(VENV)/.dev-installed
	$(BIN)/python -m pytest $(ARGS)

lint: $(VENV)/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

sanitize:
	mkdir -p build
	$(CXX) -std=c++20 -O1 -g -Wall -Wextra -Werror -pthread -Icsrc -DFT_EXACT_ALLOCATIONS -D_GLIBCXX_ASSERTIONS \
		-fsanitize=address,undefined -fno-sanitize-recover=all $(CORE) -o build/core_test
	build/core_test
