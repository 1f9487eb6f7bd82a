# The program that runs ONNX's own node test cases, and the round trip through real PyTorch.

TEST_PROGRAMS += $(BUILD)/onnx-cases

$(BUILD)/onnx-cases: $(call objects,tests/import/onnx/run_cases.cpp) $(COMMON_OBJECTS) $(CUDA_OBJECTS) \
		$(BUILD)/link-flags
	@echo "link $@"
	@$(LINK) -o $@ $(filter %.o,$^) $(LIBRARY_LIBS) $(CUDA_LIBS) $(LDLIBS)

include tests/torch/build.mk
