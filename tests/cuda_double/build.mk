# The CUDA back end on the test double. Its host objects are the product's own, and its kernels are
# the same sources, built by the host compiler. The double is one shared library that also answers
# to the names of cuBLAS, cuDNN and NCCL, so the back end opens it as it opens those.

.PHONY: cuda-double
ifdef NO_CUDA
cuda-double: cudnn-plans
	@rm -f $(BUILD)/lockstep-double $(BUILD)/cuda-tests $(BUILD)/planted-faults
	@echo "SKIPPED the tests of the CUDA back end, which need its headers: $(NO_CUDA)"
else
cuda-double: cudnn-plans $(BUILD)/lockstep-double $(BUILD)/cuda-tests $(BUILD)/planted-faults

DOUBLE_LIBRARY := $(BUILD)/double/libcuda-double.so
# These take the place of cudnn_graphs.cpp, so they are linked into the programs.
DOUBLE_PLANS := $(patsubst %,tests/cuda_double/%.cpp,cudnn_plans convolution attention)
DOUBLE_OBJECTS := $(call objects,$(filter-out $(DOUBLE_PLANS),$(wildcard tests/cuda_double/*.cpp)))
DOUBLE_KERNEL_FLAGS := $(CUDA_CPPFLAGS) -Itests -include cuda_double/device_code.hpp \
	-Wno-unknown-pragmas
DOUBLE_BACK_END := $(call objects,$(CUDA_HOST_SOURCES) $(DOUBLE_PLANS)) \
	$(CUDA_KERNEL_SOURCES:%.cu=$(BUILD)/obj/double/%.o)
CUDA_TEST_OBJECTS := $(call units,$(filter tests/backend/cuda/%,$(TEST_SOURCES))) $(SUPPORT_OBJECTS)

# The precompiled header is not position-independent.
$(DOUBLE_OBJECTS): KIND_FLAGS =
$(DOUBLE_OBJECTS): EXTRA_FLAGS = $(CUDA_CPPFLAGS) -Itests -fPIC
$(call objects,$(DOUBLE_PLANS)): EXTRA_FLAGS = $(CUDA_CPPFLAGS) -Itests
$(BUILD)/obj/tests/backend/cuda/%.o: EXTRA_FLAGS = $(TEST_CPPFLAGS) $(CUDA_CPPFLAGS)
$(CUDA_TEST_OBJECTS): KIND = test
$(CUDA_TEST_OBJECTS): | $(PRECOMPILED)/test.hpp.gch

# A GPU faults on a misaligned access, which the host would let pass.
$(BUILD)/obj/double/%.o: %.cu $(BUILD)/compile-flags | $(PRECOMPILED)/plain.hpp.gch
	@mkdir -p $(@D)
	@echo "compile $< for the double"
	@$(COMPILE) $(KIND_FLAGS) $(DOUBLE_KERNEL_FLAGS) -x c++ -fsanitize=alignment,bounds \
		-fsanitize-undefined-trap-on-error -MMD -MP -c -o $@ $<

$(DOUBLE_LIBRARY): $(DOUBLE_OBJECTS) $(BUILD)/link-flags
	@mkdir -p $(@D)
	@echo "link $@"
	@$(LINK) -shared -Wl,-soname,$(@F) -o $@ $(DOUBLE_OBJECTS) $(LIBRARY_LIBS) -lboost_context \
		-lopenblas
	@printf '\043include <%s>\n%s\n' cublasLt.h 'name libcublasLt.so. CUBLAS_VER_MAJOR' \
		library_types.h 'name libnvrtc.so. CUBLAS_VER_MAJOR' \
		cudnn.h 'name libcudnn.so. CUDNN_MAJOR' nccl.h 'name libnccl.so. NCCL_MAJOR' | \
		$(CXX) $(CUDA_CPPFLAGS) $(PREPROCESS) -E -P -x c++ - | \
		awk '$$1 == "name" { print $$2 $$3 }' | xargs -I NAME ln -sf $(@F) $(@D)/NAME

$(BUILD)/lockstep-double: $(MAIN_OBJECT) $(COMMON_OBJECTS) $(DOUBLE_BACK_END)
$(BUILD)/cuda-tests: $(CUDA_TEST_OBJECTS) $(COMMON_OBJECTS) $(DOUBLE_BACK_END)
$(BUILD)/cuda-tests: DOUBLE_LIBS = -lboost_unit_test_framework
$(BUILD)/planted-faults: $(BUILD)/obj/double/tests/cuda_double/planted_faults.o \
	$(call objects,tests/cuda_double/convolution.cpp src/backend/cuda/cudnn_plan.cpp \
		src/core/tensor.cpp)

# The older kind of run path comes before LD_LIBRARY_PATH, where the real libraries may be.
$(addprefix $(BUILD)/,lockstep-double cuda-tests planted-faults cudnn-problems \
		aten-cases-double): $(DOUBLE_LIBRARY)
	@echo "link $@"
	@$(LINK) -o $@ $(filter %.o,$^) $(DOUBLE_LIBRARY) -Wl,--disable-new-dtags \
		'-Wl,-rpath,$$ORIGIN/double' $(LIBRARY_LIBS) $(DOUBLE_LIBS) -lopenblas -ldl $(LDLIBS)
endif

include tests/cudnn_plans/build.mk
