# The library that the end-to-end tests preload to make calls fail. It is also loaded into programs
# that have no sanitizer, so it is built without one.

.PHONY: fault-library
fault-library: $(BUILD)/libfaults.so $(BUILD)/lockstep-faulty

$(BUILD)/libfaults.so: tests/faults/faults.cpp $(BUILD)/compile-flags
	@echo "compile $<"
	@$(CXX) $(PREPROCESS) $(WARNINGS) -U_FORTIFY_SOURCE -shared -fPIC -o $@ $< -ldl

# The program with a fault planted in its arithmetic.
ADD_GRADIENT := $(shell sed -n 's/^.define ADD_GRADIENT "\(.*\)"/\1/p' tests/faults/wrong_gradient.cpp)
$(BUILD)/lockstep-faulty: $(MAIN_OBJECT) $(COMMON_OBJECTS) $(BUILD)/link-flags \
		$(call objects,tests/faults/wrong_gradient.cpp src/backend/cuda/absent.cpp)
	@echo "link $@"
	@$(LINK) -o $@ $(filter %.o,$^) -Wl,--wrap=$(ADD_GRADIENT) $(LIBRARY_LIBS) $(LDLIBS)
