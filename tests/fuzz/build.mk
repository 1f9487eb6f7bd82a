# make fuzz [FUZZ_TARGETS="csv image"] [FUZZ_SECONDS=300]: builds the libFuzzer targets with clang,
# under ASan and UBSan, and runs them one after another. Corpora and findings stay in build/fuzz.

FUZZ_CXX ?= clang++
FUZZ_SECONDS ?= 300
FUZZ_TARGETS ?= $(patsubst tests/fuzz/%_fuzz.cpp,%,$(wildcard tests/fuzz/*_fuzz.cpp))
FUZZ_BUILD := $(BUILD)/fuzz

.PHONY: fuzz fuzzer
fuzzer:
	@$(call need,build test fuzz)
	@$(MAKE) BUILD=$(FUZZ_BUILD) CXX='$(FUZZ_CXX)' \
		CXXFLAGS='-O1 -gline-tables-only -Wno-unknown-warning-option' \
		SANITIZE=fuzzer-no-link,address,undefined $(FUZZ_BUILD)/fuzzer

# No input is larger than 16 KiB, so an allocation of 256 MiB is one that a header only promised.
fuzz: fuzzer
	$(PYTHON) tests/fuzz/seeds.py $(FUZZ_BUILD)/corpus
	set -e; for target in $(FUZZ_TARGETS); do \
		FUZZ_TARGET=$$target $(FUZZ_BUILD)/fuzzer -max_total_time=$(FUZZ_SECONDS) -max_len=16384 \
			-timeout=60 -malloc_limit_mb=256 -artifact_prefix=$(FUZZ_BUILD)/$$target- \
			$(FUZZ_BUILD)/corpus/$$target; \
	done

# The onnx and captured targets build a model's graphs, but run none.
FUZZED_SOURCES := $(DATA_SOURCES) $(call find,src/graph src/optim src/nn src/import src/models,*.cpp)

$(BUILD)/fuzzer: $(call objects,$(wildcard tests/fuzz/*.cpp)) $(call units,$(FUZZED_SOURCES))
	@echo "link $@"
	@$(LINK) -fsanitize=fuzzer -o $@ $^ $(LIBRARY_LIBS) $(LDLIBS)
