# The programs of tests/e2e/test_cudnn_plans.py: cudnn-problems on the test double, and cudnn-plans
# on the real cuDNN with a stand-in for the driver.

.PHONY: cudnn-plans
ifdef NO_CUDA
cudnn-plans:
	@rm -f $(BUILD)/cudnn-problems $(BUILD)/cudnn-plans
else
cudnn-plans: $(BUILD)/cudnn-problems $(BUILD)/cudnn-plans $(BUILD)/stand-in-driver/libcuda.so.1

PLAN_TEST_OBJECTS := $(call objects,$(call find,tests/cudnn_plans,*_problems.cpp))
$(PLAN_TEST_OBJECTS): KIND = test
$(PLAN_TEST_OBJECTS): EXTRA_FLAGS = $(TEST_CPPFLAGS) $(CUDA_CPPFLAGS)
$(PLAN_TEST_OBJECTS): | $(PRECOMPILED)/test.hpp.gch

$(BUILD)/cudnn-problems: $(call objects,tests/cudnn_plans/double/list_problems.cpp) \
	$(COMMON_OBJECTS) $(DOUBLE_BACK_END)

$(BUILD)/cudnn-plans: $(call objects,tests/cudnn_plans/plan_problems.cpp $(CUDNN_GRAPHS) \
		$(addprefix src/backend/cuda/,cudnn_plan.cpp calls.cpp) $(wildcard src/core/*.cpp)) \
		$(BUILD)/link-flags
	@echo "link $@"
	@$(LINK) -o $@ $(filter %.o,$^) $(LIBRARY_LIBS) $(CUDA_LIBS) $(LDLIBS)

$(BUILD)/stand-in-driver/libcuda.so.1: tests/cudnn_plans/driver.cpp $(BUILD)/compile-flags
	@mkdir -p $(@D)
	@echo "link $@"
	@$(COMPILE) -shared -fPIC -Wl,-soname,$(@F) -o $@ $<
endif
