PYTHON ?= python3
BIN := .venv/bin
DATA ?= data
PACKAGES := runtime shards pipeline train tools
# Two processes share the cores, so OpenMP's idle threads must sleep instead of spinning.
PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist loadfile

# The rehearsal's GPU is the simulated one, which only the tests in tests/gpu can use.
DEVICE ?= cuda
ifeq ($(DEVICE),cpu)
GPU_TESTS := tests/gpu
PHOTOS ?= 6
else
GPU_TESTS := tests
PHOTOS ?= 8000
endif
GPU_JOBS := build,build-ffven,train-ffven,score,score-siglip

.PHONY: install bytecode demo test quick gpu-check lint builtin

install: .venv/installed

.venv/installed: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[heic,onnx,raw,s3,dev]'
	touch $@

demo: install
	$(BIN)/foveal demo --out out/demo

builtin: install
	$(BIN)/python -m foveal.tools.remake_builtin --data "$(DATA)"

# Where PYTHONDONTWRITEBYTECODE is set, each process that a test starts would compile the source.
bytecode: install
	$(BIN)/python -m compileall -q $(PACKAGES)

test: bytecode
	$(PYTEST)

quick: bytecode
	$(PYTEST) -m 'not slow'

gpu-check: bytecode
	GPU_CHECK=$(DEVICE) $(BIN)/pytest -m gpu $(GPU_TESTS)
	$(BIN)/foveal bench --device $(DEVICE) --photos $(PHOTOS) --jobs $(GPU_JOBS)

# mypy cannot follow package_dir, so it reads the packages through links under their real names.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/typed/foveal
	ln -sf $(PACKAGES:%=../../../%) build/typed/foveal/
	cd build/typed && ../../$(BIN)/mypy --config-file ../../pyproject.toml $(PACKAGES:%=-p foveal.%)
	PYTHONPATH=build/typed $(BIN)/lint-imports
