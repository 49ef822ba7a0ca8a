PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
OUT ?= out/demo-$(shell date +%Y%m%d-%H%M%S)
# Spark starts whichever python3 comes first, for the driver and for its workers.
export PATH := $(BIN):$(PATH)
export SPARK_LOCAL_IP ?= 127.0.0.1
# Python compiles the modules that are used, which takes far less time than compiling all that are installed.
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --no-compile
unexport PYTHONDONTWRITEBYTECODE
NO_JAVA := Spark needs Java 17 or later: install it (on Debian, apt install default-jre-headless) or set JAVA_HOME

.PHONY: install demo cluster-demo cluster-demo-podman zip test test-slow test-long test-bounds test-bounds-quick test-wheel bench gpu lint java
.SILENT:

install: java .venv/installed

demo: install
	SPARK_CONF_DIR=$(CURDIR)/conf $(BIN)/spark-submit --master 'local[2]' jobs/train_tagger.py --workers 2 --out $(OUT)

cluster-demo:
	docker/demo.sh "$(OUT)"

cluster-demo-podman:
	docker/podman.sh "$(OUT)"

zip:
	mkdir -p dist
	set -e; work=$$(mktemp -d); trap 'rm -rf "$$work"' EXIT; cp -R sparkdl_criteria "$$work"; \
	cp conf/log4j2.properties conf/spark-defaults.conf "$$work/sparkdl_criteria/apps/conf"; \
	$(PYTHON) -m zipfile --create dist/sparkdl_criteria.zip "$$work/sparkdl_criteria"

test: install .venv/installed-test .venv/spark-3.5
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m 'not slow and not long'

test-slow: install .venv/installed-test .venv/spark-3.5
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m 'slow and not long'

test-long: install .venv/spark-3.5 test-bounds
	$(BIN)/python -m pytest -m long

# Compiling is most of these runs, and the checks are the same at every level of optimisation.
CHECK_BOUNDS := NUMBA_BOUNDSCHECK=1 NUMBA_OPT=1 $(BIN)/python -m pytest -p no:cacheprovider

test-bounds: .venv/installed-test
	$(CHECK_BOUNDS) tests/criteria/test_criteri*.py tests/layers tests/training/test_optimizers.py \
		tests/backend/test_large_results.py

test-bounds-quick: .venv/installed-test
	$(CHECK_BOUNDS) tests/criteria/test_criteria.py tests/layers/test_layers.py tests/training/test_optimizers.py

# The wheel gets an environment of its own, which borrows the libraries of .venv but cannot see the clone.
test-wheel: install
	set -e; work=$$(mktemp -d); trap 'rm -rf "$$work"' EXIT; mkdir "$$work/source"; \
	cp -R README.md pyproject.toml conf sparkdl_criteria "$$work/source"; cd "$$work"; \
	$(BIN)/pip wheel --quiet --disable-pip-version-check --no-deps ./source; rm -r source; \
	$(BIN)/python -m venv --without-pip env; \
	$(BIN)/pip --python env/bin/python install --quiet --disable-pip-version-check --no-deps sparkdl_criteria-*.whl; \
	echo $(CURDIR)/.venv/lib/*/site-packages >"$$(echo env/lib/*/site-packages)/borrowed.pth"; \
	test -f env/lib/*/site-packages/sparkdl_criteria/py.typed; \
	test -s env/lib/*/site-packages/sparkdl_criteria/apps/conf/spark-defaults.conf; \
	env/bin/sparkdl-criteria train-tagger --epochs 1 --out result; test -s result/report.html

bench: install .venv/installed-bench
	$(BIN)/python benchmarks/single_kernels.py
	$(BIN)/python benchmarks/table.py

gpu: .venv/installed-test
	NUMBA_ENABLE_CUDASIM=0 $(BIN)/python -m pytest tests/criteria/test_cuda.py tests/criteria/test_cuda_hardware.py
	$(BIN)/python benchmarks/gpu.py

lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

java:
	$(if $(shell "$${JAVA_HOME:+$$JAVA_HOME/bin/}java" -version >/dev/null 2>&1 && echo found),:,$(error $(NO_JAVA)))

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	echo "Installing into .venv"
	$(INSTALL) --editable .
	touch $@

.venv/installed-%: .venv/installed
	echo "Installing the $* tools"
	$(INSTALL) --editable '.[$*]'
	touch $@

# The oldest Spark that the package admits. It uses the other libraries of .venv.
.venv/spark-3.5: | $(BIN)/pip
	echo "Installing Spark 3.5"
	$(INSTALL) --no-deps --upgrade --target $@.new 'pyspark==3.5.*'
	mv $@.new $@
