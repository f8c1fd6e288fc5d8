PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
NATIVE := $(shell find engine/native -type f -not -name '*.pyc')

.PHONY: demo test lint install native docs constraints

demo: $(INSTALLED)
	$(BIN)/expertd demo $(ARGS)

# doctor fetches the starter model first, where its progress can be seen.
test: $(INSTALLED)
	$(BIN)/expertd doctor ibm-granite/granite-3.1-1b-a400m-instruct --device cpu
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

# The checkers see the three folders as they are installed: under one name.
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p .venv/lint/expertd && touch .venv/lint/expertd/__init__.py
	ln -sfn $(addprefix $(CURDIR)/,engine server tuning) .venv/lint/expertd/
	cd .venv/lint && ../bin/mypy --config-file ../../pyproject.toml -p expertd
	cd .venv/lint && ../bin/lint-imports --config ../../pyproject.toml

install: $(INSTALLED)

# The quick way to pick up an edit under engine/native.
native:
	$(BIN)/python engine/native/build.py --install $$($(BIN)/python -m expertd.engine.paths)

docs: $(INSTALLED)
	$(BIN)/python docs/settings_page.py
	$(BIN)/python docs/plot.py

constraints: | $(BIN)/pip
	CMAKE_ARGS=-DLLAMA_BUILD=OFF $(BIN)/pip install --quiet --no-cache-dir --editable '.[dev]'
	$(BIN)/pip freeze --exclude-editable > constraints.txt

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# llama-cpp-python is installed first, without its own compile: only its bindings are used.
$(INSTALLED): pyproject.toml constraints.txt $(NATIVE) | $(BIN)/pip
	CMAKE_ARGS=-DLLAMA_BUILD=OFF $(BIN)/pip install --quiet --no-cache-dir -c constraints.txt llama-cpp-python
	@echo "Building the engine. The first build takes about 7 minutes on two cores."
	$(BIN)/pip install --quiet -c constraints.txt --editable '.[dev]'
	touch $@
