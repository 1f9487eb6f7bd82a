# The CUDA back end where nvcc, cuDNN, cudnn-frontend and NCCL are found, and else its stub. CUDA=0
# asks for the stub; with CUDA=1 anything missing is an error. NO_CUDA says why there is no back end.

CUDA_ARCHS ?= 80 90
FETCHED_FRONTEND := $(BUILD)/cudnn-frontend
NVCC ?= $(firstword $(if $(CUDA_HOME),$(wildcard $(CUDA_HOME)/bin/nvcc), \
	$(shell command -v nvcc) $(wildcard /usr/local/cuda/bin/nvcc)))

ifeq ($(CUDA),0)
NO_CUDA := CUDA=0 was given
else ifeq ($(NVCC),)
NO_CUDA := nvcc was not found (set CUDA_HOME)
else
CUDA_ROOTS := $(CUDNN_ROOT) $(NCCL_ROOT) $(or $(CUDA_HOME),$(abspath $(dir $(realpath $(NVCC)))..))
CUDA_CPPFLAGS := $(addprefix -isystem ,$(filter-out /usr/include,$(CUDA_ROOTS:=/include)))
CUDA_LIBDIRS := $(wildcard $(CUDA_ROOTS:=/lib64) $(CUDA_ROOTS:=/lib))
# Each is a header, a test of its version, and what to report.
CUDA_NEEDS := cublas_v2.h 'CUBLAS_VER_MAJOR >= 12' 'cuBLAS 12+' cudnn.h 'CUDNN_MAJOR >= 9' 'cuDNN 9+' \
	nccl.h 'NCCL_VERSION_CODE >= 21400' 'NCCL 2.14+' nvtx3/nvToolsExt.h 1 NVTX
CUDA_PROBE := \043if __has_include(<%s>)\n\043include <%s>\n\043endif\n
CUDA_MISSING := $(strip $(shell set -- $(CUDA_NEEDS); while [ -n "$$1" ]; do \
	printf '$(CUDA_PROBE)\043if !__has_include(<%s>) || !(%s)\nlacks %s\n\043endif\n' \
		"$$1" "$$1" "$$1" "$$2" "$$3"; shift 3; done | \
	$(CXX) $(CUDA_CPPFLAGS) $(LIBRARY_CPPFLAGS) $(CPPFLAGS) -E -P -x c++ - 2>/dev/null | \
	sed -n 's/^lacks //p'))
FRONTEND_CPPFLAGS := -isystem $(or $(CUDNN_FRONTEND_ROOT),$(FETCHED_FRONTEND))/include
ifneq ($(CUDA_MISSING),)
NO_CUDA := nvcc is there, but not the headers of: $(CUDA_MISSING) (set CUDNN_ROOT or NCCL_ROOT)
else ifeq ($(wildcard $(lastword $(FRONTEND_CPPFLAGS))/cudnn_frontend.h),)
NO_CUDA := only cudnn-frontend is missing (run "make deps", or set CUDNN_FRONTEND_ROOT)
FRONTEND_TO_FETCH := $(if $(CUDNN_FRONTEND_ROOT),,$(FETCHED_FRONTEND))
endif
# These goals fetch cudnn-frontend, and leave the building to a second make.
FETCHES_FRONTEND := $(and $(FRONTEND_TO_FETCH),\
	$(filter deps demo test lint cudnn-frontend,$(MAKECMDGOALS)))
ifneq ($(NO_CUDA),)
$(if $(or $(FETCHES_FRONTEND),$(filter 1,$(CUDA))),,$(warning Building for the CPU only: $(NO_CUDA)))
endif
endif

# NVIDIA ships the headers in a Python wheel. They are the same in all, so one wheel is pinned.
.PHONY: cudnn-frontend
cudnn-frontend:
ifneq ($(FRONTEND_TO_FETCH),)
	@$(call need,cuda-pip)
	rm -rf $(FRONTEND_TO_FETCH).new
	$(PYTHON) -m venv $(FRONTEND_TO_FETCH).new/pip
	$(FRONTEND_TO_FETCH).new/pip/bin/pip install --quiet --disable-pip-version-check --no-deps \
		--only-binary=:all: --platform=manylinux_2_28_x86_64 --python-version=3.11 \
		--target=$(FRONTEND_TO_FETCH).new/wheel -r scripts/build/cuda-requirements.txt
	rm -rf $(FRONTEND_TO_FETCH) && mv $(FRONTEND_TO_FETCH).new/wheel $(FRONTEND_TO_FETCH)
	rm -rf $(FRONTEND_TO_FETCH).new
endif

# The one file that includes cudnn-frontend. The test double replaces it.
CUDNN_GRAPHS := src/backend/cuda/cudnn_graphs.cpp
CUDA_HOST_SOURCES := $(filter-out src/backend/cuda/absent.cpp $(CUDNN_GRAPHS), \
	$(wildcard src/backend/cuda/*.cpp))
CUDA_KERNEL_SOURCES := $(wildcard src/backend/cuda/*.cu)

ifdef NO_CUDA
$(if $(FETCHES_FRONTEND),,$(if $(filter 1,$(CUDA)),$(error CUDA=1 was given, but $(NO_CUDA))))
CUDA_OBJECTS := $(call objects,src/backend/cuda/absent.cpp)
CUDA_LIBS :=
else
CUDA_OBJECTS := $(call objects,$(CUDNN_GRAPHS) $(CUDA_HOST_SOURCES) $(CUDA_KERNEL_SOURCES))
# The run path is where the program looks for the libraries that it opens once it takes a GPU.
CUDA_LIBS := $(addprefix -L,$(CUDA_LIBDIRS)) $(addprefix -Wl$(comma)-rpath$(comma),$(CUDA_LIBDIRS)) \
	-lcudart_static -ldl -lrt

# Machine code for each architecture, and PTX of the last for GPUs that are newer still.
CUDA_TARGETS := $(foreach arch,$(CUDA_ARCHS),-gencode arch=compute_$(arch),code=sm_$(arch)) \
	-gencode arch=compute_$(lastword $(CUDA_ARCHS)),code=compute_$(lastword $(CUDA_ARCHS))
COMPILE_KERNELS = $(NVCC) -ccbin $(lastword $(filter-out -%,$(CXX))) \
	--forward-unknown-to-host-compiler $(PREPROCESS) -O2 -lineinfo $(CUDA_TARGETS) \
	$(NVCCFLAGS) --fmad=false -Xptxas --warn-on-spills,--warn-on-local-memory-usage \
	$(addprefix -Xcompiler ,-Wall -Wextra -Wno-missing-field-initializers $(EXACT_FLAGS)) \
	$(if $(WERROR),--Werror all-warnings -Xptxas --warning-as-error -Xcompiler -Werror)

$(call objects,$(CUDA_HOST_SOURCES)): EXTRA_FLAGS = $(CUDA_CPPFLAGS)
$(CUDA_OBJECTS): $(BUILD)/cuda-flags

# Optimising cudnn-frontend takes minutes, and its code runs only before a graph is captured.
$(call objects,$(CUDNN_GRAPHS)): KIND_FLAGS = -O0
$(call objects,$(CUDNN_GRAPHS)): EXTRA_FLAGS = $(CUDA_CPPFLAGS) $(FRONTEND_CPPFLAGS)
$(call objects,$(CUDNN_GRAPHS)): $(BUILD)/frontend-flags
$(BUILD)/frontend-flags: always
	@$(call stamp,$(FRONTEND_CPPFLAGS))

$(BUILD)/obj/%.o: %.cu | $(BUILD)/compile-flags
	@mkdir -p $(@D)
	@echo "compile $<"
	@$(COMPILE_KERNELS) -MMD -MP -c -o $@ $<

$(BUILD)/cuda-flags: always
	@$(call stamp,$(COMPILE_KERNELS) $(CUDA_CPPFLAGS))
endif
