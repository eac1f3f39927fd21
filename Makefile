PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO_MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PLATFORMS ?= $(VENV)/platforms
# Two test processes with one thread each get more done on a small machine than one with two.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile
CORE := tests/calibration/methods tests/calibration/qdq tests/export/test_graphs.py tests/export/test_attention.py tests/models \
	tests/runtime/bundle tests/runtime/generate tests/runtime/language tests/sparkport/test_api.py tests/sparkport/test_manual.py
BACKEND = $(shell $(BIN)/python -c "from sparkport.runtime.backends.qnn import qnn_installed as q; print('qnn' if q() else 'cpu')")

.PHONY: demo test test-quick lint test-slow test-apps test-platforms

demo: $(VENV)/installed
	$(BIN)/sparkport export --model $(DEMO_MODEL) --context 256 --out out/demo-float
	$(BIN)/sparkport calibrate out/demo-float --quick --out out/demo
	$(BIN)/sparkport verify --bundle out/demo --backend $(BACKEND) --min-snr 20 --out out/export_parity.json

test: lint
	$(PYTEST)

test-quick: lint
	$(PYTEST) $(CORE)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-slow: $(VENV)/installed-slow
	$(PYTEST) -m slow --ignore tests/platforms

# One folder of tests/, as in `make test-slow-export`.
test-slow-%: $(VENV)/installed-slow
	$(PYTEST) -m slow tests/$*

# tests/clients/test_apps.py says what this needs. The default jars are Debian's libandroid-json-java and libjna-java.
test-apps: export CLASSPATH ?= /usr/share/java/com.android.json.jar:/usr/share/java/jna.jar
test-apps: $(VENV)/installed-dev
	$(BIN)/pytest -m apps tests/clients

# Windows runs in Wine and Linux aarch64 in qemu. The first run installs both with apt-get and micromamba.
test-platforms: $(VENV)/installed-dev
	tests/platforms/setup.sh $(BIN)/python $(PLATFORMS)
	SPARKPORT_PLATFORMS=$(PLATFORMS) OMP_NUM_THREADS=1 $(BIN)/pytest -m slow tests/platforms

$(VENV)/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt torch
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

# The harness is no part of `dev`, since what it brings slows every import of transformers.
$(VENV)/installed-slow: $(VENV)/installed-dev
	$(BIN)/pip install --quiet -c constraints.txt 'lm-eval[api,hf]' -e '.[frameworks]'
	touch $@
