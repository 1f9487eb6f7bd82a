# make lint: the formatter check, the layering, clang-tidy, shellcheck, ruff and mypy. Warnings are errors.

# Other versions format and check differently, so these are Debian 12's.
CLANG_FORMAT := clang-format-14
CLANG_TIDY := clang-tidy-14

CPP_FILES = $(call find,include src tests,*.cpp *.hpp *.cu *.cuh)
LINT_TOOLS := $(BUILD)/lint-tools

.PHONY: lint lint-tools format check-format check-layers check-shell check-python check-tidy \
	check-files check-numerics
lint:
	@$(call need,build test lint $(CUDA_TEST_NEEDS))
	@+$(fetch_frontend) || [ -z '$(LOCKSTEP_REQUIRE_TOOLS)' ]
	@$(MAKE) --keep-going check-format check-layers check-numerics check-shell check-python \
		check-tidy

lint-tools: $(LINT_TOOLS)/installed
$(LINT_TOOLS)/installed: scripts/build/lint-requirements.txt
	$(PYTHON) -m venv $(LINT_TOOLS)
	$(LINT_TOOLS)/bin/pip install --quiet --disable-pip-version-check -r $<
	@touch $@

format: lint-tools
	$(CLANG_FORMAT) -i $(CPP_FILES)
	$(LINT_TOOLS)/bin/ruff format packaging scripts src/python tests

check-format:
	@echo "clang-format"
	@$(CLANG_FORMAT) --dry-run --Werror $(CPP_FILES)

check-layers:
	$(PYTHON) scripts/build/check_layers.py

check-numerics:
	$(PYTHON) scripts/build/check_numerics.py

# A unity build hides a missing #include, so this parses each file alone.
check-files: $(patsubst %,$(BUILD)/parse/%,$(COMMON_SOURCES) src/cli/main.cpp $(UNIT_SOURCES))
$(BUILD)/parse/%: $(BUILD)/compile-flags $(GENERATED)/onnx.pb.h
	@$(COMPILE) $(TEST_CPPFLAGS) $(VERSION_FLAGS) -isystem $(GENERATED) -fsyntax-only $*

check-shell:
	shellcheck .ci/run $(call find,jobs scripts tests,*.sh *.sbatch)

check-python: lint-tools
	$(LINT_TOOLS)/bin/ruff format --check packaging scripts src/python tests
	$(LINT_TOOLS)/bin/ruff check packaging scripts src/python tests
	$(LINT_TOOLS)/bin/mypy $(call find,scripts,*.py)
	$(LINT_TOOLS)/bin/mypy src/python

# Most of clang-tidy's time goes into the standard headers, so it reads each folder as one unit.
# In return, a name that is private to a file must be unique in its folder.
TIDY_FOLDERS := $(patsubst %/,%,$(sort $(dir $(call find,src tests,*.cpp))))
TIDY_SOURCES = $(wildcard $*/*.cpp $*/*.cu)
TIDY_ORDER = $(call unit_order,$(TIDY_SOURCES))
ifdef NO_CUDA
TIDY_FOLDERS := $(filter-out tests/backend/cuda tests/cuda_double tests/cudnn_plans%,$(TIDY_FOLDERS))
$(BUILD)/tidy/src/backend/cuda: TIDY_SOURCES = src/backend/cuda/absent.cpp
else
# It cannot parse CUDA 13, so it reads the kernels as the test double does.
$(BUILD)/tidy/src/backend/cuda: TIDY_SOURCES = $(CUDNN_GRAPHS) $(CUDA_HOST_SOURCES) \
	$(CUDA_KERNEL_SOURCES)
$(BUILD)/tidy/src/backend/cuda $(BUILD)/tidy/tests/cuda_double: TIDY_FLAGS = $(DOUBLE_KERNEL_FLAGS)
endif

check-tidy: $(addprefix $(BUILD)/tidy/,$(TIDY_FOLDERS))
	@$(if $(NO_CUDA),echo "SKIPPED clang-tidy on the CUDA back end: $(NO_CUDA)")

$(BUILD)/tidy/%: always
	@mkdir -p $(@D)
	@echo "clang-tidy $*"
	@printf '#include "%s"  // NOLINT(bugprone-suspicious-include)\n' $(TIDY_ORDER) > $@.cpp
	@$(CLANG_TIDY) --quiet --config-file=.clang-tidy $@.cpp -- -I. $(PREPROCESS) $(TEST_CPPFLAGS) \
		$(CUDA_CPPFLAGS) $(FRONTEND_CPPFLAGS) $(VERSION_FLAGS) $(TIDY_FLAGS) -fno-caret-diagnostics
