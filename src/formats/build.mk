# Generates the protobuf classes of ONNX models and of TensorBoard's event files. ONNX's own library
# has its classes too, but would load the shared protobuf; see PROTOBUF_LIBS.

PROTOC ?= $(firstword $(wildcard $(addsuffix /bin/protoc,$(ROOTS))) protoc)
# onnx.proto is looked up on the compiler's include path.
ifndef ONNX_PROTO
ONNX_PROTO := $(filter %/onnx.proto,$(shell echo | $(CXX) $(LIBRARY_CPPFLAGS) $(CPPFLAGS) \
	-w -M -include onnx/onnx.proto -x c++ - 2>/dev/null))
endif
GENERATED := $(BUILD)/generated

# The reader walks the descriptors, which the lite runtime lacks.
$(GENERATED)/onnx.pb.h: $(ONNX_PROTO) | $(BUILD)/compile-flags
	@[ -n '$(ONNX_PROTO)' ] || { echo 'onnx/onnx.proto was not found; set ONNX_PROTO' >&2; exit 1; }
	@mkdir -p $(@D)
	@echo "generate $@"
	@sed '/optimize_for/d' $(ONNX_PROTO) > $(@D)/onnx.proto
	@$(PROTOC) --proto_path=$(@D) --cpp_out=$(@D) onnx.proto

$(GENERATED)/tfevents.pb.h: src/report/tfevents.proto | $(BUILD)/compile-flags
	@mkdir -p $(@D)
	@echo "generate $@"
	@$(PROTOC) --proto_path=$(<D) --cpp_out=$(@D) $(<F)

ONNX_USERS := $(call objects,$(wildcard src/formats/onnx*.cpp) tests/import/onnx/onnx_test.cpp) \
	$(call objects,src/formats/all.cpp tests/import/onnx/all.cpp) \
	$(BUILD)/tidy/src/formats $(BUILD)/tidy/tests/import/onnx
TFEVENTS_USERS := $(call objects,src/report/tensorboard.cpp src/report/all.cpp) \
	$(BUILD)/tidy/src/report $(BUILD)/parse/src/report/tensorboard.cpp
$(ONNX_USERS): $(GENERATED)/onnx.pb.h
$(TFEVENTS_USERS): $(GENERATED)/tfevents.pb.h
$(ONNX_USERS) $(TFEVENTS_USERS): private LIBRARY_CPPFLAGS += -isystem $(GENERATED)
