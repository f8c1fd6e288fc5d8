PYTHON ?= python3
PREFIX ?= $(HOME)/.local
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed
NATIVE := $(shell find engine/native -type f -not -name '*.pyc') engine/protocol/counters.py
FLOORS := $(VENV)/floors
PACKAGING := $(VENV)/packaging
BACKENDS ?= cpu vulkan cuda
# Three workers suit two cores, since the emulated link mostly waits.
PARALLEL := -n 3 --dist loadfile --no-loadscope-reorder
# Not every shell expands the ~ in PREFIX=~/somewhere.
ROOT := $(abspath $(patsubst ~/%,$(HOME)/%,$(PREFIX)))
CLI_BIN := $(ROOT)/lib/expertd/bin
ifeq ($(filter install-cli,$(MAKECMDGOALS)),install-cli)
$(if $(filter 1,$(words $(ROOT))),,$(error PREFIX must be one folder, with no space in its path))
endif

# Installs with the pip in folder $(1). llama-cpp-python goes first, without its own compile: only its bindings
# are used. That wheel stays out of pip's cache, where other projects would find it.
define pip-install
CMAKE_ARGS=-DLLAMA_BUILD=OFF $(1)/pip install --quiet --no-cache-dir -c constraints.txt llama-cpp-python
@echo "Building the engine. The first build takes several minutes, and longer for a GPU."
$(1)/pip install --quiet -c constraints.txt $(2)
endef

.PHONY: demo test test-race test-floors sanitize sanitize-address sanitize-thread lint install install-cli wheels native rebase patches docs constraints

demo: $(INSTALLED)
	$(BIN)/expertd demo $(ARGS)

# doctor fetches the starter model first, where its progress can be seen.
test: $(INSTALLED)
	$(BIN)/expertd doctor ibm-granite/granite-3.1-1b-a400m-instruct --device cpu
	$(BIN)/pytest $(PARALLEL) -m 'not race' $(ARGS)

test-race: $(INSTALLED)
	$(BIN)/pytest $(PARALLEL) -m race $(ARGS)

# With each of pyproject.toml's dependencies at its lowest version. The tests' own tools have no floors.
test-floors:
	$(PYTHON) -m venv --clear $(FLOORS)
	$(FLOORS)/bin/pip install --quiet uv
	$(FLOORS)/bin/uv pip compile --quiet --resolution lowest-direct pyproject.toml -o $(FLOORS)/floors.txt
	$(FLOORS)/bin/uv pip install --python $(FLOORS) -c $(FLOORS)/floors.txt --editable '.[dev]'
	$(FLOORS)/bin/pytest $(PARALLEL) -m 'not race' $(ARGS)

sanitize: sanitize-address sanitize-thread

sanitize-address sanitize-thread: sanitize-%: $(INSTALLED)
	$(BIN)/python -m bench.sanitize $* $(ARGS)

# The checkers see the three folders as they are installed: under one name.
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p $(VENV)/lint/expertd && touch $(VENV)/lint/expertd/__init__.py
	ln -sfn $(addprefix $(CURDIR)/,engine server tuning) $(VENV)/lint/expertd/
	cd $(VENV)/lint && ../bin/mypy --config-file $(CURDIR)/pyproject.toml -p expertd
	cd $(VENV)/lint && ../bin/lint-imports --config $(CURDIR)/pyproject.toml

install: $(INSTALLED)

# For users: a copy that needs no checkout, in a virtual environment of its own.
install-cli: | $(CLI_BIN)/pip
	$(call pip-install,$(CLI_BIN),.)
	mkdir -p $(ROOT)/bin
	ln -sf $(CLI_BIN)/expertd $(ROOT)/bin/expertd
	@[ "$$(command -v expertd)" -ef $(ROOT)/bin/expertd ] || echo 'To use it: export PATH="$(ROOT)/bin:$$PATH"'

# Into dist/wheels: all that an install with no compiler needs. The cpu wheel is expertd itself.
wheels: | $(PACKAGING)/bin/pip
	$(PACKAGING)/bin/pip install --quiet 'auditwheel>=6.3' ninja patchelf wheel
	PATH="$(abspath $(PACKAGING))/bin:$$PATH" python -m engine.native.wheels $(BACKENDS)

# The quick way to pick up an edit under engine/native.
native:
	$(BIN)/python engine/native/build.py --install $$($(BIN)/python -m expertd.engine.system.paths)

# Puts llama.cpp with our edits into llama.cpp/. With SOURCE, a newer llama-cpp-python, they are moved onto that.
rebase:
	$(PYTHON) -m engine.native.rebase open $(SOURCE)

# Writes the patches from the edits in llama.cpp/.
patches:
	$(PYTHON) -m engine.native.rebase save

docs: $(INSTALLED)
	$(BIN)/python docs/settings_page.py
	$(BIN)/python -m docs.metrics_page
	$(BIN)/python -m bench.architectures --page docs/models.md
	$(BIN)/python docs/plot.py

constraints: | $(BIN)/pip
	CMAKE_ARGS=-DLLAMA_BUILD=OFF $(BIN)/pip install --quiet --no-cache-dir --editable '.[dev]'
	$(BIN)/pip freeze --exclude-editable > constraints.txt

$(BIN)/pip $(CLI_BIN)/pip $(PACKAGING)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 11) and sys.exit("expertd needs Python 3.11 or later: name one, as in PYTHON=python3.12")'
	$(PYTHON) -m venv $(@:/bin/pip=)

$(INSTALLED): pyproject.toml constraints.txt $(NATIVE) | $(BIN)/pip
	$(call pip-install,$(BIN),--editable '.[dev]')
	touch $@
