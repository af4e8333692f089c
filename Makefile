# Each target first makes its own environment, from the pinned versions in requirements/.
PYTHON ?= python3
VENV ?= .venv
LOWEST ?= build/lowest
SOURCE ?= .
BIN = $(VENV)/bin

.PHONY: demo test test-lowest lint wheel benchmarks

demo: $(VENV)/.installed
	$(BIN)/mlnood demo

# One thread for each test process, since the processes already fill the cores.
test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4

# The same tests, at the lowest versions that pyproject.toml allows.
test-lowest:
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/pip install -q uv
	$(LOWEST)/bin/uv pip install -q -p $(LOWEST) --resolution lowest-direct -e '.[arviz,dask,lsp,onnx,transformers]'
	$(LOWEST)/bin/uv pip install -q -p $(LOWEST) pytest pytest-xdist hypothesis pandas 'pyarrow<19' xlsxwriter
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(LOWEST)/bin/pytest -q -n auto --maxprocesses 4

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Build the wheel, and run it in a clean environment outside the checkout. SOURCE may be a git URL.
wheel:
	@set -e; away=$$(mktemp -d); trap 'rm -rf "$$away"' EXIT; \
	$(PYTHON) -m venv "$$away/env"; \
	"$$away/env/bin/pip" wheel -q --no-deps -w "$$away" "$(SOURCE)"; \
	"$$away/env/bin/pip" install -q --no-compile -c requirements/base.txt "$$away"/mlnood-*.whl; \
	cd "$$away"; \
	env/bin/mlnood check rules/gtsrb_supervised.rules; \
	env/bin/mlnood demo

benchmarks: $(VENV)/.installed-dev
	$(BIN)/pip install -q -c requirements/dev.txt -r requirements/benchmarks.txt
	@for name in $(filter-out %/common.py %/published.py %/simple.py,$(wildcard benchmarks/*.py)); do \
		echo "== $$name"; $(BIN)/python $$name || exit; \
	done

$(VENV)/.installed: requirements/base.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -r requirements/base.txt
	$(BIN)/pip install -q --no-deps -e .
	touch $@

# pytorch-ood is only compared against, and would bring a torchvision that needs another torch.
$(VENV)/.installed-dev: $(VENV)/.installed requirements/dev.txt
	$(BIN)/pip install -q -r requirements/dev.txt
	$(BIN)/pip install -q --no-deps pytorch-ood==0.4.0
	touch $@
