PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-gpu test-frameworks lint wheel-check

demo: .venv/core.stamp
	$(BIN)/selfsup demo

test: .venv/dev.stamp
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

# The acceptance run for a machine with a GPU. ARGS="--device cpu --small" is its form for a CPU.
test-gpu: .venv/dev.stamp
	$(BIN)/python -m tests.gpu.acceptance $(ARGS)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the wheel and runs it outside the checkout.
wheel-check: .venv/dev.stamp
	tests/packaging/check_wheel.sh

# Installs detectron2 and mmdetection from conda-forge, and loads our exports in them.
test-frameworks: .venv/dev.stamp
	tests/frameworks/run.sh

$(BIN)/python:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip

# mmengine brings opencv-python, which needs libGL. Without it, the headless build serves.
.venv/%.stamp: setup.cfg | $(BIN)/python
	$(BIN)/pip install --editable ".$(if $(filter dev,$*),[dev])"
	$(BIN)/python -c "import cv2" 2>/dev/null || \
		$(BIN)/pip install --force-reinstall --no-deps opencv-python-headless
	touch $@
