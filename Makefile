PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Compiling takes most of the tests' time, and two processes fill two cores with it.
PYTEST := $(BIN)/python -m pytest -n 2 --dist worksteal

.PHONY: figure1 test test-compiled test-costly test-jax test-sample test-slow test-lowest lint docs test-install examples golden bench gpu-report gpu-compile

figure1: $(VENV)/.installed
	$(BIN)/c2st figure1 --out out

test: $(VENV)/.installed-test
	$(PYTEST) $(TESTS)

# The tests of single calls, which `make test` runs on NumPy, with every call compiled.
test-compiled: $(VENV)/.installed-test
	$(PYTEST) --compiled $(or $(TESTS),tests/inference tests/methods tests/explain tests/apps/drift)

test-costly: $(VENV)/.installed-test
	$(PYTEST) -m 'costly and not slow' $(TESTS)

# JAX=0.11 names a version, which is put beside the environment's own and shadows it.
test-jax: $(VENV)/.installed-test $(VENV)/jax-$(JAX)
	PYTHONPATH=$(abspath $(VENV))/jax-$(JAX) $(PYTEST) $(TESTS)

$(VENV)/jax-%: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target $@ 'jax==$*.*' 'jaxlib==$*.*'

test-sample: $(VENV)/.installed-test
	$(PYTEST) -m sampled $(TESTS)

test-slow: $(VENV)/.installed-test
	$(BIN)/python -m pytest -m slow $(TESTS)

# The oldest release that pyproject.toml allows of each dependency.
test-lowest: .venv-lowest/.installed
	.venv-lowest/bin/python -m pytest -n 2 --dist worksteal $(TESTS)

.venv-lowest/.installed: pyproject.toml
	$(PYTHON) -m venv --clear .venv-lowest
	sed -n 's/^ *"\([a-z-]*\)>=\([0-9.]*\)",$$/\1==\2/p' pyproject.toml >.venv-lowest/pins.txt
	.venv-lowest/bin/python -m pip install --quiet --requirement .venv-lowest/pins.txt --editable '.[test]'
	touch $@

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The site's source keeps the repository's layout, so that the same links work in both.
docs: $(VENV)/.installed-docs
	rm -rf build/docs && mkdir -p build/docs/notebooks && cp -r README.md CHANGELOG.md docs build/docs
	ls notebooks/*.ipynb | PATH="$(abspath $(BIN)):$$PATH" xargs -n 1 -P 2 jupyter nbconvert --execute --to markdown \
		--template-file docs/site/notebook.md.j2 --output-dir build/docs/notebooks
	find build/docs -name '*.md' -exec sed -i.bak 's/\.ipynb)/.md)/g' {} + && find build/docs -name '*.bak' -delete
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/mkdocs build --strict

test-install: $(VENV)/.installed-dev
	bash tests/install.sh $(abspath $(BIN))/python

examples:
	$(PYTHON) -m venv --clear .venv-examples
	.venv-examples/bin/python -m pip install --quiet '.[files,images,dask]' scikit-learn
	.venv-examples/bin/python tests/examples.py

bench: $(VENV)/.installed-bench
	$(BIN)/python -m bench.speed

golden: $(VENV)/.installed-test
	PYTHONPATH=tests $(BIN)/python tests/test_golden.py

# Installs nothing: PYTHON must have JAX for the device, and the library's other dependencies.
gpu-report:
	$(PYTHON) -m bench.gpu_report --out $(or $(REPORT),out)

# TARGET is XLA's description of a card, and CUDA a CUDA 13 toolkit. No GPU is needed.
gpu-compile: $(VENV)/.installed
	@test -n "$(TARGET)" || { echo "Name a card's description: make gpu-compile TARGET=h100.txtpb"; exit 2; }
	version=$$($(BIN)/python -c 'import jax; print(jax.__version__)'); \
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(VENV)/cuda \
		jax-cuda13-plugin==$$version jax-cuda13-pjrt==$$version
	PYTHONPATH=$(VENV)/cuda JAX_PLATFORMS=cpu C2ST_CACHE=off XLA_FLAGS=--xla_gpu_cuda_data_dir=$(or $(CUDA),/usr/local/cuda) \
		$(BIN)/python -m bench.gpu_compile --target $(TARGET)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
