PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LOCK := envs/requirements.lock
# Passed on to the command: make run ARGS="plan --configfile my.yaml"
ARGS ?=

# Two dependencies of Snakemake publish no wheel. Both are installed as pure Python.
INSTALL := $(BIN)/pip install --quiet --constraint $(LOCK) \
	--only-binary :all: --no-binary connection-pool,immutables
SKIP_C_EXTENSION := -C--global-option=build_py -C--build-option=--skip-build

.PHONY: run test test-gpu lint check-wheel bench bench-gpu lock

run: $(VENV)/runtime-installed
	$(BIN)/snakemake --cores all $(ARGS)

test: $(VENV)/dev-installed
	$(BIN)/pytest -n auto --maxprocesses 8

# Both GPU targets use $(PYTHON) as it is, because a GPU image brings its own torch and Triton.
GPU_PYTHON := TRITON_INTERPRET=0 PYTHONPATH="src:.:$$PYTHONPATH" $(PYTHON)

test-gpu:
	$(GPU_PYTHON) -c "import torch; torch.cuda.init()"
	$(GPU_PYTHON) -m pytest -n auto --maxprocesses 8 tests/gpu tests/calibrate/test_cuda.py $(ARGS)

bench-gpu:
	$(GPU_PYTHON) -m benchmarks.gpu $(ARGS)

lint: $(VENV)/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/snakefmt --check Snakefile workflow
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/snakemake --lint

# Installs the built wheel for $(PYTHON) in a temporary directory, and runs the demo there.
check-wheel: $(VENV)/dev-installed
	directory=$$(mktemp -d) && trap 'rm -rf "$$directory"' EXIT && \
	$(BIN)/uv build --quiet --wheel --no-build-isolation --out-dir "$$directory" && \
	$(PYTHON) -m venv "$$directory/venv" && \
	"$$directory/venv/bin/pip" install --quiet --no-compile --constraint $(LOCK) "$$directory"/*.whl && \
	cd "$$directory" && venv/bin/hotslice run

bench: $(VENV)/dev-installed
	$(BIN)/python -m benchmarks

# Pins the latest release of everything that pyproject.toml lists, for every supported Python.
lock: $(VENV)/dev-installed
	$(BIN)/uv pip compile pyproject.toml --quiet --all-extras --universal --upgrade \
		--no-annotate --custom-compile-command "make lock" --output-file $(LOCK)

$(VENV)/runtime-installed: $(LOCK) pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) $(SKIP_C_EXTENSION) immutables
	$(INSTALL) --editable .
	touch $@

$(VENV)/dev-installed: $(VENV)/runtime-installed
	$(INSTALL) --editable '.[dev]'
	touch $@
