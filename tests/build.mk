# The unit tests: one Boost.Test program from tests/MODULE/*_test.cpp and tests/support.

TEST_SOURCES := $(call find,tests,*_test.cpp)
UNIT_SOURCES := $(filter-out tests/backend/cuda/%,$(TEST_SOURCES))
SUPPORT_OBJECTS := $(call objects,$(wildcard tests/support/*.cpp))
UNIT_OBJECTS := $(call units,$(UNIT_SOURCES)) $(SUPPORT_OBJECTS)
TEST_PROGRAMS := $(BUILD)/unit-tests cuda-double fault-library
TEST_CPPFLAGS := -Itests -DBOOST_TEST_DYN_LINK

# Test code is not worth optimising: it would double the build time.
FLAGS_test = -O0
$(UNIT_OBJECTS): KIND = test
$(UNIT_OBJECTS): | $(PRECOMPILED)/test.hpp.gch
$(BUILD)/obj/tests/%.o: EXTRA_FLAGS = $(TEST_CPPFLAGS)

$(BUILD)/unit-tests: $(UNIT_OBJECTS) $(COMMON_OBJECTS) $(CUDA_OBJECTS) $(BUILD)/link-flags
	@echo "link $@"
	@$(LINK) -o $@ $(filter %.o,$^) $(LIBRARY_LIBS) $(CUDA_LIBS) $(LDLIBS) \
		-lboost_unit_test_framework

# The readers of ONNX and TensorBoard, which check our files. LOCKSTEP_TOOLS_PYTHON names an
# interpreter that already has them. Where pip fails, as on a node without a network, the tests that
# need them are skipped, unless LOCKSTEP_REQUIRE_TOOLS is set.
.PHONY: test-tools
test-tools: $(if $(LOCKSTEP_TOOLS_PYTHON),,$(BUILD)/test-tools/installed)
$(BUILD)/test-tools/installed: tests/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check -r $<
	@touch $@

include tests/cuda_double/build.mk

# The data module and what it uses, for programs that test it alone.
DATA_SOURCES := $(call find,src/core src/formats src/config src/data,*.cpp)

$(BUILD)/loader-bench: $(call objects,tests/bench/loader_bench.cpp) $(call units,$(DATA_SOURCES))
	@echo "link $@"
	@$(LINK) -o $@ $^ $(LIBRARY_LIBS) $(LDLIBS)

include tests/fuzz/build.mk
include tests/faults/build.mk
include tests/import/onnx/build.mk
include tests/import/aten/build.mk

$(BUILD)/ring-bench: $(call objects,tests/comm/ring_bench.cpp $(wildcard src/core/*.cpp src/comm/*.cpp))
	@echo "link $@"
	@$(LINK) -o $@ $^ $(LIBRARY_LIBS) $(LDLIBS)
