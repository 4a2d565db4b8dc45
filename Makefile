# Each target installs what it needs in .venv. The README has the plain commands behind them.

# The environment's Python version. uv finds or downloads that interpreter.
PYTHON_VERSION ?= $(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin

# If uv is not on PATH, BOOTSTRAP_PYTHON (any version) installs it in .tools.
BOOTSTRAP_PYTHON ?= python3
UV := $(or $(shell command -v uv),.tools/bin/uv)

# Empty if the environment is missing or its interpreter does not start.
VENV_VERSION := $(shell $(BIN)/python -c 'import sys; print(*sys.version_info[:2], sep=".")' 2>/dev/null)

# uv installs no bytecode, so without this each subprocess of the tests would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs bench clean FORCE

demo: $(VENV)/.has-demo
	$(BIN)/python examples/onnx_pipeline.py --out out
	$(BIN)/diagnostics show out/healthy.sarif --format html -o out/healthy.html
	$(BIN)/diagnostics show out/broken.sarif --format html -o out/broken.html
	$(BIN)/diagnostics show out/broken.sarif
	$(BIN)/diagnostics run --check-outputs --reproducers -o out/miscompiled.sarif examples/optimize_model.py \
		|| test $$? = 1  # It finds the miscompile.
	$(BIN)/diagnostics show out/miscompiled.sarif --format html -o out/miscompiled.html
	@echo "Pages: miscompiled.html, broken.html and healthy.html in $(CURDIR)/out"

test: $(VENV)/.has-dev
	$(BIN)/python -m pytest -n auto --maxprocesses 8 $(ARGS)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict diagnostics _diagnostics_pytest_plugin

docs: $(VENV)/.has-dev
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf $(VENV) .tools out site build dist *.egg-info

# Outside the checkout, because pyenv's python3 fails here if it lacks the .python-version.
.tools/bin/uv:
	cd / && $(BOOTSTRAP_PYTHON) -m venv --clear "$(CURDIR)/.tools"
	.tools/bin/python -m pip install --quiet uv

ifneq ($(VENV_VERSION),$(PYTHON_VERSION))
$(VENV)/pyvenv.cfg: FORCE
endif

$(VENV)/pyvenv.cfg: | $(UV)
	@test ! -f $@ || echo "Replacing $(VENV): expected Python $(PYTHON_VERSION), got $(or $(VENV_VERSION),no interpreter)"
	$(UV) venv --quiet --clear --seed --python $(PYTHON_VERSION) $(VENV)

$(VENV)/.has-%: pyproject.toml setup.py diagnostics/core/_quiet.c $(VENV)/pyvenv.cfg | $(UV)
	$(UV) pip install --quiet --python $(BIN)/python --reinstall-package sarif-diagnostics --editable ".[$*]"
	touch $@
