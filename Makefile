PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OUT ?= runs/demo

.PHONY: demo test bench bench-tpu calibrate sweep lint clean

demo: $(VENV)/.demo
	$(BIN)/morphtools demo --out "$(OUT)" --overwrite

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

bench: $(VENV)/.dev
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python -m benchmarks.regularizer_speed
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python -m benchmarks.pruning_speed
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python -m benchmarks.profile_speed

bench-tpu: $(VENV)/.dev
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python -m benchmarks.tpu_resnet

calibrate: $(VENV)/.dev
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python -m benchmarks.tpu_shapes
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python -m benchmarks.tpu_calibration

sweep: $(VENV)/.dev
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python -m benchmarks.applications

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

clean:
	rm -rf $(VENV) build *.egg-info

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# One stamp file for each extra, so that pip runs again only when the requirements change.
$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@
