PROMPT ?= Why is the sky blue?
VENV ?= .venv
PYTHON ?= $(shell cat .python-version)
# On Linux, PyPI's torch depends on 4 GB of CUDA libraries. An empty value selects that build.
TORCH_BACKEND ?= $(if $(shell command -v nvidia-smi),,cpu)
UV := $(or $(shell command -v uv),.uv/bin/uv)
INSTALL := $(UV) pip install --quiet --python $(VENV) --constraint constraints.txt --editable
RESOLVE := $(UV) pip compile --quiet --no-header --no-annotate pyproject.toml --extra dev
PLATFORMS := x86_64-manylinux_2_34 aarch64-manylinux_2_34 aarch64-apple-darwin
export PROMPT
# uv installs no bytecode, and compiling torch and transformers at each start takes several seconds.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint pins check-pins

run: $(VENV)/installed
	@$(VENV)/bin/forerun generate -- "$$PROMPT" < /dev/null

test: $(VENV)/tools
	OMP_WAIT_POLICY=passive $(VENV)/bin/pytest -q --numprocesses auto --maxprocesses 4 \
		--dist loadfile --no-loadscope-reorder $(TESTS)

lint: $(VENV)/tools
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

# Pins the latest release of every library, for all platforms.
pins: | $(UV)
	$(RESOLVE) --universal --upgrade --python-version 3.14 --output-file constraints.txt

# Fails if a pinned library would need a compiler on a supported platform.
check-pins: | $(UV)
	for platform in $(PLATFORMS); do for version in 3.14 3.15; do \
		MACOSX_DEPLOYMENT_TARGET=15.0 $(RESOLVE) --constraint constraints.txt --only-binary :all: \
			--python-platform $$platform --python-version $$version > /dev/null || exit; \
	done; done

# Distributions ship Python without pip, or without the part of venv that installs pip.
.uv/bin/uv:
	python3 -m pip install --quiet --target .uv uv || \
		(python3 -m venv .uv && .uv/bin/pip install --quiet uv)

$(VENV)/pyvenv.cfg: .python-version | $(UV)
	$(UV) venv --quiet --clear --python $(PYTHON) $(VENV)

$(VENV)/installed: $(VENV)/pyvenv.cfg pyproject.toml constraints.txt | $(UV)
	@echo "Installing the libraries into $(VENV)." >&2
	$(if $(TORCH_BACKEND),$(INSTALL) . --torch-backend $(TORCH_BACKEND) 2> /dev/null ||) $(INSTALL) .
	@touch $@

$(VENV)/tools: $(VENV)/installed
	$(INSTALL) '.[dev]'
	@touch $@
