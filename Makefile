# Each target sets up what it needs in .venv. PYTHON picks the interpreter that creates it.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
# One thread to a worker: idle OpenMP threads spin on the cores of the others.
PYTEST := PATH="$(BIN):$$PATH" OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal -p no:benchmark

.PHONY: bench test lint build sanitize test-slow gpu-check clean

bench: build
	$(BIN)/python -m bench --suite quick

test: build $(VENV)/.dev
	$(PYTEST)

build: $(VENV)/.base
	$(BIN)/python setup.py --quiet build_ext --inplace

# mypy knows nothing of `package_dir`, so it reads a copy laid out as the wheel is.
lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $$(find csrc tests -name '*.cpp' -o -name '*.h')
	rm -rf build/typed && mkdir -p build/typed
	cp -R fastdil bench examples setup.py pyproject.toml build/typed && cp -R kernels build/typed/fastdil
	cd build/typed && $(BIN)/mypy --cache-dir ../mypy-cache fastdil bench examples setup.py

sanitize: build $(VENV)/.dev
	$(BIN)/python -m tests.csrc.sanitize

test-slow: build $(VENV)/.dev
	$(BIN)/python -m pytest tests/*/slow_*.py

# Uses PYTHON's own torch and Triton, and no network. PARTS chooses among its parts.
gpu-check:
	PYTHON="$(PYTHON)" bash tests/gpu_check.sh $(PARTS)

clean:
	rm -rf build dist fastdil/backends/*.so

$(VENV)/.base: pyproject.toml requirements/base.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -r requirements/base.txt
	FASTDIL_NO_EXTENSION=1 $(BIN)/python -m pip install --quiet --no-build-isolation -e .
	touch $@

$(VENV)/.dev: $(VENV)/.base requirements/dev.txt
	$(BIN)/python -m pip install --quiet -r requirements/dev.txt
	touch $@
