# The programs that run single ATen ops for tests/torch, on the CPU and through the CUDA double.

ATEN_CASES_OBJECTS := $(call objects,tests/import/aten/run_cases.cpp) $(COMMON_OBJECTS)

$(BUILD)/aten-cases: $(ATEN_CASES_OBJECTS) $(CUDA_OBJECTS) $(BUILD)/link-flags
	@echo "link $@"
	@$(LINK) -o $@ $(filter %.o,$^) $(LIBRARY_LIBS) $(CUDA_LIBS) $(LDLIBS)

$(BUILD)/aten-cases-double: $(ATEN_CASES_OBJECTS) $(DOUBLE_BACK_END)
