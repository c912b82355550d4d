PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow

demo: $(VENV)/.installed
	@echo "Compiling the kernels, which takes up to a minute the first time..."
	@$(BIN)/python -c 'import edgeboxes; edgeboxes.propose("examples/photographs/cat.jpg")'
	$(BIN)/edgeboxes run examples/photographs demo-output --overwrite
	$(BIN)/edgeboxes show demo-output demo-output-report.html
	@echo
	@echo "To see the boxes, open file://$(CURDIR)/demo-output-report.html"
	@echo "Next, try your own images: $(BIN)/edgeboxes run DIRECTORY proposals"

test: $(VENV)/.installed-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/pytest

# Fault, cluster and install tests. A test skips if a program is missing; .ci/run installs them.
test-slow: $(VENV)/.installed-test
	$(BIN)/pytest -m slow

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@ $(VENV)/.installed
