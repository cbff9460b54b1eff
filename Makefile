PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OUT ?= runs/demo
DATA ?= data
CORE_TESTS := tests/tpu_util_test.py tests/regularizer/regularizer_test.py tests/one_shot/prune_test.py \
	tests/report/report_test.py::ReportTest::test_shrink \
	tests/training/distributed_test.py::StepTest

# Without bytecode, each of the many processes that tests start would compile TensorFlow anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs test test-hub with-torch bench-time bench-one-shot test-quick test-tpu-tensorflow test-installs bench bench-accuracy bench-tpu calibrate sweep lint clean

demo: $(VENV)/.demo
	$(BIN)/morphtools demo --out "$(OUT)" --overwrite

test: $(VENV)/.compile test-hub
	$(BIN)/pytest --numprocesses 2 --dist loadscope -rs

test-hub: $(VENV)-hub/.hub
	$(VENV)-hub/bin/pytest --numprocesses 2 tests/hub

# Where pip finds no CPU build of this release, it takes one with CUDA, of several GB.
with-torch: $(VENV)/.torch

test-quick: $(VENV)/.compile
	$(BIN)/pytest --numprocesses 2 --dist loadscope --quick

# Cloud TPUs run TensorFlow 2.20.
test-tpu-tensorflow: $(VENV)-2.20/.core
	$(VENV)-2.20/bin/pytest $(CORE_TESTS)

test-installs:
	$(PYTHON) tests/installs.py

bench: $(VENV)/.dev
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python -m benchmarks.regularizer_speed
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python -m benchmarks.pruning_speed
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python -m benchmarks.profile_speed
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python -m benchmarks.epoch_speed
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python -m benchmarks.data_loading

bench-accuracy: $(VENV)/.bench
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python -m benchmarks.accuracy

bench-one-shot: $(VENV)/.bench $(VENV)-hub/.hub
	TF_CPP_MIN_LOG_LEVEL=3 $(VENV)-hub/bin/python -m benchmarks.one_shot.ours "$(DATA)"
	$(BIN)/python -m benchmarks.one_shot.rival "$(DATA)"
	$(BIN)/python -m benchmarks.one_shot.plot

bench-time: $(VENV)-hub/.hub
	TF_CPP_MIN_LOG_LEVEL=3 $(VENV)-hub/bin/python -m benchmarks.measured_time "$(DATA)"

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
	$(@D)/bin/pip install --quiet --no-compile --disable-pip-version-check --editable ".[hub,demo,litert]" pytest pytest-xdist
	touch $@
