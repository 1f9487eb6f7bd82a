# make          build build/lockstep          make install PREFIX=... [DESTDIR=...]
# make demo     install, build, train         make dist     source archive
# make test     install, build, test          make lint     formatter check and linters
# make check-gpu  build, then check and benchmark this machine's GPUs
# make check-portable  check other compilers and processors against the golden hashes
# docs/install.md lists the variables.

VERSION := 0.1.0
BUILD ?= build
PREFIX ?= /usr/local
override PREFIX := $(patsubst ~/%,$(HOME)/%,$(PREFIX))
CXXFLAGS ?= -O2
JOBS ?= $(shell n=$$(nproc); echo $$((n < 16 ? n : 16)))
ifeq ($(MAKELEVEL)$(filter -j%,$(MAKEFLAGS)),0)
MAKEFLAGS += -j$(JOBS)
endif
# These goals clear the build folder or start a second make in it, so they share it with no other.
ifneq ($(and $(word 2,$(MAKECMDGOALS)),$(filter clean deps demo test lint golden check-portable%,$(MAKECMDGOALS))),)
.NOTPARALLEL:
endif
MAKEFLAGS += --no-print-directory --no-builtin-rules
.DELETE_ON_ERROR:
.DEFAULT_GOAL := all

include scripts/build/libraries.mk

# These come after CXXFLAGS, so that a site's -ffast-math cannot break the promise.
EXACT_FLAGS := -fno-fast-math -ffp-contract=off -fno-math-errno -fno-trapping-math
WARNINGS := -Wall -Wextra -Wshadow -Wno-missing-field-initializers $(if $(WERROR),-Werror)
SANITIZE_FLAGS := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all)
PREPROCESS = -std=c++20 -Iinclude -Isrc $(LIBRARY_CPPFLAGS) $(CPPFLAGS)
COMPILE = $(CXX) $(PREPROCESS) $(WARNINGS) $(CXXFLAGS) $(EXACT_FLAGS) $(SANITIZE_FLAGS) -pthread
LINK = $(CXX) $(SANITIZE_FLAGS) -pthread $(LDFLAGS)
PRECOMPILED ?= $(BUILD)/precompiled
KIND = plain
FLAGS_hot = $(if $(SANITIZE),,-O3)
FLAGS_cold = $(if $(SANITIZE),,-O1)
KIND_FLAGS = $(FLAGS_$(KIND)) -include $(PRECOMPILED)/$(KIND).hpp

# The files below some folders, at any depth, that match some patterns.
find = $(sort $(foreach pattern,$(2),$(shell find $(1) -type f -name '$(pattern)')))
objects = $(patsubst %,$(BUILD)/obj/%.o,$(basename $(1)))
MAIN_OBJECT := $(call objects,src/cli/main.cpp)
COMMON_SOURCES := $(filter-out src/cli/main.cpp src/backend/cuda/%,$(call find,src,*.cpp))
# Plain loops that rely on the vectoriser.
HOT_SOURCES := $(wildcard src/backend/cpu/*.cpp) src/formats/decode.cpp \
	$(patsubst %,src/data/%.cpp,scan transform readers/synthetic) \
	$(wildcard src/data/image/*.cpp) src/data/augment/picture_ops.cpp
# Code that runs at start-up, or for microseconds a step. Optimising it less shortens the build.
COLD_MODULES := backend/checks backend/reference backend/reference/ops cli compiler config graph \
	graph/ops import import/aten import/onnx models optim report session

# Most of a compiler's time goes into headers, so a folder's other files are compiled as one unit.
# UNITY=0 compiles each alone: slower from the start, and quicker after a small change.
UNITY ?= 1
OWN_UNITS := $(if $(filter 0,$(UNITY)),%,$(if $(SANITIZE),,$(HOT_SOURCES)) src/core/%)
units = $(call objects,$(filter $(OWN_UNITS),$(1)) \
	$(addsuffix all.cpp,$(sort $(dir $(filter-out $(OWN_UNITS),$(1))))))
# A back end's program.cpp calls every kernel, so it must follow their definitions.
unit_order = $(filter-out %/program.cpp,$(1)) $(filter %/program.cpp,$(1))
COMMON_OBJECTS := $(call units,$(COMMON_SOURCES))

# Sets CUDA_OBJECTS and CUDA_LIBS: the back end, or its stub.
include src/backend/cuda/build.mk
include src/formats/build.mk
include tests/build.mk
include scripts/build/lint.mk
include scripts/build/portable.mk

# Debian's Python packages are for its own interpreter, which may not be the first on the PATH.
PYTHON ?= $(shell python3 -c 'import pytest, xdist, h5py, PIL, netCDF4, pandas, tables' \
	2>/dev/null && echo python3 || echo /usr/bin/python3)
CUDA_TEST_NEEDS := $(if $(NO_CUDA),$(if $(FRONTEND_TO_FETCH),cuda-test),cuda-test)

# Installs what some groups of scripts/build/deps.sh lack. A second make then finds the new libraries.
need = CXX='$(CXX)' PYTHON='$(PYTHON)' PROTOC='$(PROTOC)' ONNX_PROTO='$(abspath $(ONNX_PROTO))' \
	scripts/build/deps.sh $(1) -- $(LIBRARY_CPPFLAGS) $(CPPFLAGS) $(filter -L%,$(LIBRARY_LIBS)) $(LDFLAGS)
fetch_frontend = $(if $(FRONTEND_TO_FETCH),$(MAKE) cudnn-frontend,true)

.PHONY: all deps demo test run-tests sanitize bench check-gpu install dist clean
all: $(BUILD)/lockstep

deps:
	@$(call need,build)
	@+$(fetch_frontend)

demo:
	@$(call need,build demo)
	@+$(fetch_frontend) || true
	@$(MAKE) all
	@scripts/demo.sh $(BUILD)/lockstep $(BUILD)/demo

test:
	@$(call need,build test $(CUDA_TEST_NEEDS))
	@+$(fetch_frontend) || [ -z '$(LOCKSTEP_REQUIRE_TOOLS)' ]
	@$(MAKE) run-tests

run-tests:
	@$(MAKE) all $(TEST_PROGRAMS)
	@$(MAKE) test-tools || [ -z '$(LOCKSTEP_REQUIRE_TOOLS)' ]
	$(BUILD)/unit-tests --report_level=short
	$(if $(NO_CUDA),,$(BUILD)/cuda-tests --report_level=short)
	LOCKSTEP_BUILD=$(BUILD) $(PYTHON) -m pytest -n 2 -rs -q -p no:cacheprovider tests/e2e

# The unit tests again, under ASan and UBSan.
sanitize:
	@$(call need,build test)
	@$(MAKE) BUILD=$(BUILD)/sanitize SANITIZE=address,undefined CXXFLAGS='-O0 -g1' CUDA=0 \
		$(BUILD)/sanitize/unit-tests
	$(BUILD)/sanitize/unit-tests --report_level=short

# TORCH_PYTHON is an interpreter that has PyTorch.
TORCH_PYTHON ?= python3
bench: all
	$(TORCH_PYTHON) scripts/bench/benchmark.py --lockstep $(BUILD)/lockstep $(BENCH_OPTIONS)

# docs/gpu.md describes it. STAGES chooses some, and $OUT names the folder for the results.
check-gpu: all
	PYTHON=$(TORCH_PYTHON) $(TORCH_PYTHON) scripts/offline/check.py --lockstep $(BUILD)/lockstep cuda $(STAGES)

install: all
	install -D -m 755 $(BUILD)/lockstep '$(DESTDIR)$(PREFIX)/bin/lockstep'
	find jobs -type f -exec install -D -m 644 {} '$(DESTDIR)$(PREFIX)/share/lockstep/{}' \;
	find src/python -type f ! -name '*.pyc' -printf '%P\n' | \
		xargs -I{} install -D -m 644 src/python/{} '$(DESTDIR)$(PREFIX)/share/lockstep/python/{}'
	find README.md CHANGELOG.md docs -type f -exec install -D -m 644 {} '$(DESTDIR)$(PREFIX)/share/doc/lockstep/{}' \;

dist:
	@mkdir -p $(BUILD)
	tar -czf $(BUILD)/lockstep-$(VERSION).tar.gz --sort=name --owner=0 --group=0 --numeric-owner \
		--exclude=__pycache__ --transform='s|^|lockstep-$(VERSION)/|S' \
		Makefile README.md CHANGELOG.md pyproject.toml docs include jobs packaging scripts src tests \
		.ci .clang-format .clang-tidy .gitignore .mypy.ini .ruff.toml

$(BUILD)/lockstep: $(MAIN_OBJECT) $(COMMON_OBJECTS) $(CUDA_OBJECTS) $(BUILD)/link-flags
	@echo "link $@"
	@$(LINK) -o $@ $(filter %.o,$^) $(LIBRARY_LIBS) $(CUDA_LIBS) $(LDLIBS)

$(BUILD)/obj/%.o: %.cpp $(BUILD)/compile-flags | $(PRECOMPILED)/plain.hpp.gch
	@mkdir -p $(@D)
	@echo "compile $<"
	@$(COMPILE) $(KIND_FLAGS) $(EXTRA_FLAGS) -MMD -MP -c -o $@ $<

$(BUILD)/obj/%/all.o: $(BUILD)/obj/%/all.cpp $(BUILD)/compile-flags | $(PRECOMPILED)/plain.hpp.gch
	@echo "compile $*"
	@$(COMPILE) $(KIND_FLAGS) $(EXTRA_FLAGS) -I. -Wno-subobject-linkage \
		-MMD -MP -c -o $@ $<

.PRECIOUS: $(BUILD)/obj/%/all.cpp
$(BUILD)/obj/%/all.cpp: always
	@mkdir -p $(@D)
	@printf '#include "%s"\n' $(call unit_order,$(filter-out $(OWN_UNITS), \
		$(filter $(wildcard $*/*.cpp),$(COMMON_SOURCES) $(TEST_SOURCES)))) > $@.new
	@$(keep_if_changed)

# A precompiled header serves one level of optimisation, so each KIND of object has its own.
$(PRECOMPILED)/%.hpp.gch: scripts/build/precompiled.hpp $(BUILD)/compile-flags
	@mkdir -p $(@D)
	@cp $< $(basename $@)
	@$(COMPILE) $(FLAGS_$*) -x c++-header -o $@ $(basename $@)
.PRECIOUS: $(PRECOMPILED)/%.hpp.gch

COLD_OBJECTS := $(call objects,$(COLD_MODULES:%=src/%/all.cpp) $(CUDA_HOST_SOURCES))
$(COLD_OBJECTS): KIND = cold
$(COLD_OBJECTS): | $(PRECOMPILED)/cold.hpp.gch
HOT_OBJECTS := $(call objects,$(HOT_SOURCES) src/backend/cpu/all.cpp)
$(HOT_OBJECTS): KIND = hot
$(HOT_OBJECTS): | $(PRECOMPILED)/hot.hpp.gch

# --version names the build by a hash of the sources and flags.
PRODUCT_FILES := $(filter-out src/python/%,$(call find,src include,*))
BUILD_HASH = $(shell echo '$(subst ',,$(CXXFLAGS))' | cat - $(PRODUCT_FILES) | sha256sum | cut -c-8)
VERSION_FLAGS = -DLOCKSTEP_VERSION='"$(VERSION)"' -DLOCKSTEP_BUILD='"$(BUILD_HASH)"'
$(BUILD)/obj/src/core/version.o: EXTRA_FLAGS = $(VERSION_FLAGS)
$(BUILD)/obj/src/core/version.o: Makefile $(PRODUCT_FILES)

# A stamp changes only when its flags do, so that other flags rebuild what they affect.
keep_if_changed = if cmp -s $@.new $@; then rm $@.new; else mv $@.new $@; fi
stamp = mkdir -p $(@D); printf '%s\n' '$(subst ','\'',$(1))' > $@.new; $(keep_if_changed)
.PHONY: always
$(BUILD)/compile-flags: always
	@[ -e $@ ] || ONLY_LOOK=1 $(call need,build)
	@$(call stamp,$(COMPILE))
$(BUILD)/link-flags: always
	@$(call stamp,$(LINK) $(LIBRARY_LIBS) $(CUDA_LIBS) $(LDLIBS))

clean:
	rm -rf $(BUILD)

-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)
