PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OUT ?= runs/demo
DATA ?= data
CORE_TESTS := tests/tpu_util_test.py tests/regularizer/regularizer_test.py tests/pruning/prune_test.py \
	tests/report/report_test.py::ReportTest::test_shrink \
	tests/shrinking/distributed_test.py::StepTest
# Each worker has a core, on which further threads would only spin.
WORKERS := --numprocesses 2 --dist worksteal
ONE_THREAD := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 TF_NUM_INTRAOP_THREADS=1

# Without bytecode, each of the many processes that tests start would compile TensorFlow anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs test test-tensorflow test-others test-hub test-jax with-torch bench-time bench-files bench-one-shot test-quick test-tpu-tensorflow test-installs bench bench-accuracy bench-tpu calibrate sweep lint clean

demo: $(VENV)/.demo
	$(BIN)/morphtools demo --out "$(OUT)" --overwrite

# The parts run side by side, so that no core idles while one of them ends.
test: $(VENV)/.compile
	$(MAKE) --jobs 2 --keep-going test-tensorflow test-others

test-tensorflow: $(VENV)/.compile
	$(ONE_THREAD) $(BIN)/pytest $(WORKERS) -rs

test-others:
	$(MAKE) --jobs 1 --keep-going test-hub test-jax WORKERS=

# A process has one backend.
test-jax: $(VENV)/.dev
	$(ONE_THREAD) KERAS_BACKEND=jax JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1 $(BIN)/pytest tests/on_jax

test-hub: $(VENV)-hub/.hub
	$(ONE_THREAD) $(VENV)-hub/bin/pytest $(WORKERS) tests/hub

# Where pip finds no CPU build of this release, it takes one with CUDA, of several GB.
with-torch: $(VENV)/.torch

test-quick: $(VENV)/.compile
	$(ONE_THREAD) $(BIN)/pytest $(WORKERS) --quick

# 2.20 is the newest release of tensorflow-tpu, the only TensorFlow with TPU kernels.
test-tpu-tensorflow: $(VENV)-2.20/.core
	$(ONE_THREAD) $(VENV)-2.20/bin/pytest $(CORE_TESTS)

test-installs:
	$(PYTHON) tests/installs.py

bench: $(VENV)/.dev
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python -m benchmarks.regularizer_speed
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python -m benchmarks.pruning_speed
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python -m benchmarks.profile_speed
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python -m benchmarks.epoch_speed
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python -m benchmarks.jax_backend
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python -m benchmarks.one_shot.scaling
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python -m benchmarks.drop_holds

bench-accuracy: $(VENV)/.bench
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python -m benchmarks.accuracy

bench-one-shot: $(VENV)/.bench $(VENV)-hub/.hub
	TF_CPP_MIN_LOG_LEVEL=3 $(VENV)-hub/bin/python -m benchmarks.one_shot.ours "$(DATA)"
	$(BIN)/python -m benchmarks.one_shot.rival "$(DATA)"
	$(BIN)/python -m benchmarks.one_shot.plot

bench-time: $(VENV)-hub/.hub
	TF_CPP_MIN_LOG_LEVEL=3 $(VENV)-hub/bin/python -m benchmarks.measured_time "$(DATA)"

bench-files: $(VENV)-hub/.hub
	TF_CPP_MIN_LOG_LEVEL=3 $(VENV)-hub/bin/python -m benchmarks.exported_files "$(DATA)"

bench-tpu: $(VENV)/.compile
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python -m benchmarks.tpu_resnet

calibrate: $(VENV)/.compile
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python -m benchmarks.tpu_shapes
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python -m benchmarks.tpu_calibration

sweep: $(VENV)/.dev $(VENV)-hub/.hub
	TF_CPP_MIN_LOG_LEVEL=3 $(VENV)-hub/bin/python -m benchmarks.hub_families
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python -m benchmarks.applications

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

clean:
	rm -rf $(VENV) $(VENV)-2.20 $(VENV)-hub build *.egg-info

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# One stamp file for each extra, so that pip runs again only when the requirements change.
$(VENV)/.bench $(VENV)/.demo $(VENV)/.dev $(VENV)/.torch: $(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --disable-pip-version-check --editable ".[$*]"
	touch $@

# Some package indexes do not offer libtpu, which is under Google Cloud's terms.
$(VENV)/.compile: $(VENV)/.dev
	$(BIN)/pip install --quiet --no-compile --disable-pip-version-check --editable ".[compile]" \
		|| echo "WARNING: the compile extra is not installed. Tests of the TPU compiler are skipped."
	touch $@

$(VENV)-2.20/.core: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --disable-pip-version-check --editable . "tensorflow==2.20.*" pytest
	touch $@

$(VENV)-hub/.hub: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --disable-pip-version-check --editable ".[hub,jax,demo,litert]" pytest pytest-xdist
	touch $@
