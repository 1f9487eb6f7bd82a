# make test-torch: the Python package with real PyTorch. It uses TORCH_PYTHON if that has all that
# the tests import, and else installs the CPU build under build/.

TORCH_HOME := $(BUILD)/torch
TORCH_IMPORTS := import torch, onnxscript, safetensors, pytest, xdist, expecttest, h5py, xxhash, \
	pandas, pyarrow, PIL, datasets, transformers, peft, hatchling, pip, sklearn
TORCH_PROGRAMS := lockstep aten-cases $(if $(NO_CUDA),,lockstep-double aten-cases-double)
TORCH_PIP := $(TORCH_HOME)/bin/python -m pip install --quiet --disable-pip-version-check

.PHONY: test-torch
test-torch: $(addprefix $(BUILD)/,$(TORCH_PROGRAMS))
	@python='$(TORCH_PYTHON)'; \
	if ! "$$python" -c '$(TORCH_IMPORTS)' 2>/dev/null; then \
		$(MAKE) $(TORCH_HOME)/installed && python='$(TORCH_HOME)/bin/python' || exit; \
	fi; \
	LOCKSTEP_BUILD=$(BUILD) LOCKSTEP='$(abspath $(BUILD))/lockstep' OMP_NUM_THREADS=1 \
		PYTHONPATH='$(CURDIR)/src/python:$(CURDIR)/tests/torch:$(CURDIR)/tests/e2e' \
		"$$python" -m pytest -n 2 -rs -q -p no:cacheprovider -p no:logging tests/torch

# PyPI's torch brings gigabytes of CUDA libraries, so conda-forge's is the first choice.
$(TORCH_HOME)/installed: tests/torch/requirements.txt tests/torch/requirements-no-deps.txt
	rm -rf $(@D)
	if command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge \
			pytorch-cpu=2.14 python=3.13 pip; \
	else \
		$(PYTHON) -m venv $(@D) && $(TORCH_PIP) 'torch==2.14.*'; \
	fi
	$(TORCH_PIP) -r tests/torch/requirements.txt
	$(TORCH_PIP) --no-deps -r tests/torch/requirements-no-deps.txt
	@touch $@
