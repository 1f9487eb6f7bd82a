# make check-portable       the golden hashes with 4 and 16 lanes, and on aarch64 under qemu-user
# make check-portable-full  also with GCC and Clang at -O1 and -O3, and every case on aarch64
# make golden               rewrites the golden hashes
# Each variant is a program, $(PORTABLE)/NAME/lockstep. VARIANTS chooses some.

PORTABLE := $(BUILD)/portable
VARIANTS ?= lanes-4 lanes-16 aarch64
FULL_VARIANTS := $(VARIANTS) gcc-O1 gcc-O3 clang-O1 clang-O3
VARIANT_PROGRAMS = $(VARIANTS:%=$(PORTABLE)/%/lockstep)
GOLDEN = LOCKSTEP_BUILD=$(BUILD) $(PYTHON) tests/e2e/golden.py
GOLDEN_OPTIONS ?= --quick

.PHONY: golden check-portable check-portable-full
golden: all
	$(GOLDEN) write $(if $(UNRELEASED),--unreleased)
	@$(MAKE) all

check-portable:
	@$(call need,build test portable)
	@$(MAKE) all $(VARIANT_PROGRAMS)
	$(GOLDEN) check $(GOLDEN_OPTIONS) $(VARIANT_PROGRAMS)

check-portable-full:
	@$(MAKE) check-portable VARIANTS='$(FULL_VARIANTS)' GOLDEN_OPTIONS=

# Writes the target as a script that runs a command with the script's arguments.
wrapper = mkdir -p $(@D); printf '\043!/bin/sh\nexec %s "$$@"\n' '$(1)' > $@; chmod +x $@

$(PORTABLE)/lanes-4/lockstep: always
	@$(call wrapper,env LOCKSTEP_MAX_LANES=4 $(abspath $(BUILD))/lockstep)

# This build, with other CPU kernels: those for AVX-512, in vectors that any AVX2 processor can run.
CPU_SOURCES := $(call unit_order,$(wildcard src/backend/cpu/*.cpp))
$(PORTABLE)/lanes-16/cpu.o: $(wildcard src/backend/cpu/*) $(call find,include,*) $(BUILD)/compile-flags
	@mkdir -p $(@D)
	@echo "compile src/backend/cpu with 16 lanes"
	@printf '#include "%s"\n' $(CPU_SOURCES) > $(@D)/cpu.cpp
	@$(COMPILE) -O1 -I. -Wno-subobject-linkage -DLOCKSTEP_EMULATE_16_LANES -c -o $@ $(@D)/cpu.cpp
$(PORTABLE)/lanes-16/lockstep: $(PORTABLE)/lanes-16/cpu.o $(MAIN_OBJECT) $(CUDA_OBJECTS) \
		$(filter-out $(BUILD)/obj/src/backend/cpu/%,$(COMMON_OBJECTS))
	@echo "link $@"
	@$(LINK) -o $@ $^ $(LIBRARY_LIBS) $(CUDA_LIBS) $(LDLIBS)

# The other variants are whole builds. Every folder is one unit, which is quickest from the start.
VARIANT_FLAGS := CUDA=0 WERROR= OWN_UNITS=src/core/% FLAGS_hot= FLAGS_cold=
CLANG := clang++ -Wno-unknown-warning-option

$(PORTABLE)/gcc-%/lockstep: always
	@$(MAKE) $(VARIANT_FLAGS) BUILD=$(@D) CXX=g++ CXXFLAGS=-$* $@

$(PORTABLE)/clang-%/lockstep: always
	@$(MAKE) $(VARIANT_FLAGS) BUILD=$(@D) CXX='$(CLANG)' CXXFLAGS=-$* $@

SYSROOT := $(abspath $(PORTABLE))/arm64-sysroot
SYSROOT_LIBS := $(SYSROOT)/usr/lib/aarch64-linux-gnu
$(SYSROOT)/unpacked: scripts/build/sysroot.sh scripts/build/deps.sh
	scripts/build/sysroot.sh arm64 $(SYSROOT)
	@touch $@

# Another compiler, architecture and level of optimisation at once.
$(PORTABLE)/aarch64/lockstep: $(SYSROOT)/unpacked always
	@$(MAKE) $(VARIANT_FLAGS) BUILD=$(@D)/build CXXFLAGS=-O0 FLAGS_hot=-O1 LDFLAGS=-fuse-ld=lld \
		CXX='$(CLANG) --target=aarch64-linux-gnu --sysroot=$(SYSROOT)' ROOTS= \
		MPI_CPPFLAGS=-I$(SYSROOT_LIBS)/openmpi/include MPI_LIBS=$(SYSROOT_LIBS)/openmpi/lib/libmpi.so \
		HDF5_CPPFLAGS=-I$(SYSROOT)/usr/include/hdf5/serial HDF5_LIBS=-lhdf5_serial \
		LZF_CPPFLAGS=-I$(SYSROOT)/usr/include/liblzf $(@D)/build/lockstep
	@$(call wrapper,qemu-aarch64 -cpu cortex-a72 -L $(SYSROOT) $(abspath $(@D))/build/lockstep)
