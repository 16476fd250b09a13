# `make demo` and `make test` do all set-up themselves. docs/building.md lists the settings.

PYTHON ?= python3
VENV ?= .venv
# What pip is asked for when there is no torch yet: the version that CI tests.
TORCH ?= torch==2.13.0

python := $(VENV)/bin/python
# The CUTLASS wheel serves for its headers alone, so pip need not miss its Python dependencies.
pip_install := $(python) -m pip install --quiet --no-warn-conflicts

ifeq ($(FLASH_EXT_ARCHS)$(TORCH_CUDA_ARCH_LIST)$(shell nvidia-smi -L 2>/dev/null | grep ^GPU),)
export FLASH_EXT_ARCHS := none
no_gpu := yes
endif

.PHONY: demo test lint sanitize native

demo: native
	$(pip_install) .
	$(python) -m flash_ext

test: native
	$(pip_install) ".[test]"
	$(python) -m pytest $(PYTEST_FLAGS)

lint: native
	$(pip_install) ".[test,lint]"
	$(python) -m ruff check
	$(python) -m ruff format --check
	$(python) -m mypy
	find csrc benchmarks -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu' | \
	  xargs $(VENV)/bin/clang-format --dry-run --Werror

# Every family is built, because a GPU can run the older ones too.
sanitize: export FLASH_EXT_ARCHS ?= 75,80,90
# csrc/hopper/pipeline.cuh says why racecheck needs it.
sanitize: export FLASH_EXT_NVCC_FLAGS += -DFLASH_EXT_EVERY_LANE_ARRIVES
sanitize: native
	$(python) -m tools.sanitize $(SANITIZE_FLAGS)

# pip would compile this too, but without showing progress. Without NumPy, importing torch warns.
native: | $(python)
	$(if $(no_gpu),@echo "No GPU was found: skipping the CUDA build. Everything runs on the CPU path.")
	@$(python) -m pip show --quiet torch 2>/dev/null || $(python) -m pip install $(TORCH)
	$(pip_install) ninja numpy
ifneq ($(FLASH_EXT_ARCHS),none)
	$(pip_install) --no-deps -r third_party/cutlass.txt
endif
	$(python) -m tools.build

# A torch that $(PYTHON) has is shared, not fetched again.
$(python):
	$(PYTHON) -m venv $(VENV) $(shell $(PYTHON) -m pip show -q torch 2>/dev/null && echo --system-site-packages)
