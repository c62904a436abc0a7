# Each target sets up the virtual environment that it needs.
PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
DATA ?= $(AUGCTL_TEST_DATA)
BIN = .venv/bin

.PHONY: demo test lint docs screenshot test-browser test-nnunet test-install bench bench-peers study clean FORCE

demo: .venv/.run
	$(BIN)/augctl expand sample_data/cells build/demo/cells --recipe microscopy --overwrite
	$(BIN)/augctl carvemix sample_data/brains build/demo/Dataset501_Brains --recipe default --overwrite
	$(BIN)/augctl preview sample_data/brains build/demo/preview.png --carvemix --recipe default --rows 2 --columns 2 -q
	$(BIN)/augctl report build/demo/Dataset501_Brains build/demo/report.html
	@echo "Open build/demo/report.html in a browser to review the samples."

test: .venv/.dev
	$(BIN)/pytest -n auto $(PYTEST_ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The generated pages and the README's image.
docs: .venv/.dev
	$(BIN)/python docs/generate.py
	$(BIN)/augctl preview sample_data/brains docs/preview.png --rows 3 --columns 2 -q

# The README's image of a report. This target and the next need Chromium on PATH.
screenshot: .venv/.dev
	$(BIN)/python docs/screenshot.py

test-browser: .venv/.dev
	$(BIN)/pytest -m browser

test-nnunet: .venv/.dev .venv-nnunet/.ready
	AUGCTL_NNUNET=$(abspath .venv-nnunet/bin) AUGCTL_TEST_DATA=$(DATA) $(BIN)/pytest -m nnunet

test-install: .venv/.dev
	$(BIN)/pytest -m install

bench: .venv/.run
	$(BIN)/python benchmarks/bench.py $(if $(DATA),--data $(DATA)) $(SECTIONS)

bench-peers: .venv-peers/.ready
	.venv-peers/bin/python benchmarks/race.py $(if $(DATA),--data $(DATA))
	.venv-peers/bin/python benchmarks/operations.py
	.venv-peers/bin/python benchmarks/conversion.py build/conversion
	$(if $(DATA),.venv-peers/bin/python benchmarks/patches.py $(DATA)/brain)

study: .venv-nnunet/.ready
	$(if $(DATA),,$(error DATA must name the directory of the datasets in docs/study.md))
	PATH="$(abspath .venv-nnunet/bin):$$PATH" python benchmarks/study/study.py $(DATA) build/study $(STUDY_ARGS)

clean:
	rm -rf build dist .venv .venv-nnunet .venv-peers

# Succeeds if the interpreter $(1) runs and has the version in .python-version.
check_version = $(1) -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(PYTHON_VERSION)")' 2>/dev/null

# An environment that is missing, broken or has another Python version is recreated.
.venv/pyvenv.cfg .venv-nnunet/pyvenv.cfg .venv-peers/pyvenv.cfg: FORCE
	@$(call check_version,$(@D)/bin/python) && exit; \
	$(call check_version,$(PYTHON)) || { \
	    echo "error: '$(PYTHON)' is missing or is not Python $(PYTHON_VERSION). Install that version with" \
	        "'uv python install $(PYTHON_VERSION)', 'pyenv install $(PYTHON_VERSION)' or from python.org," \
	        "or name its interpreter: make PYTHON=/path/to/python" >&2; \
	    exit 1; }; \
	$(PYTHON) -m venv --clear $(@D)

.venv/.run: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/pip install -q -e .
	touch $@

.venv/.dev: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/pip install -q -e ".[dev]"
	touch $@ .venv/.run

# pip takes the latest nnU-Net whose own dependencies can be installed.
.venv-nnunet/.ready: pyproject.toml .venv-nnunet/pyvenv.cfg
	.venv-nnunet/bin/pip install -q "nnunetv2>=2.8.1" "monai>=1.6.2" -e .
	touch $@

# MONAI 1.6.2 cannot be imported under torch 2.16.
.venv-peers/.ready: pyproject.toml .venv-peers/pyvenv.cfg
	.venv-peers/bin/pip install -q "torch!=2.16.*" monai albumentations torchio batchgeneratorsv2 rt-utils dcm2niix -e .
	touch $@
