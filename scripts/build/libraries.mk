# Finds the libraries. A NAME_ROOT variable, as environment modules set them, names a prefix.

MPICC ?= mpicc
ROOTS := $(BOOST_ROOT) $(HDF5_ROOT) $(subst :, ,$(CMAKE_PREFIX_PATH))
ROOT_LIBDIRS := $(wildcard $(addsuffix /lib,$(ROOTS)) $(addsuffix /lib64,$(ROOTS)))
ROOT_INCLUDES := $(filter-out /usr/include,$(wildcard $(addsuffix /include,$(ROOTS))))

MPI_CPPFLAGS ?= $(shell $(MPICC) --showme:compile 2>/dev/null)
MPI_LIBS ?= $(shell $(MPICC) --showme:link 2>/dev/null || echo -lmpi)
ifdef HDF5_ROOT
HDF5_LIBS ?= -lhdf5
else
HDF5_CPPFLAGS ?= $(shell pkg-config --cflags hdf5 2>/dev/null)
HDF5_LIBS ?= $(shell pkg-config --libs hdf5 2>/dev/null || echo -lhdf5)
endif
# Debian keeps lzf.h in a folder of its own.
LZF_CPPFLAGS ?= $(shell pkg-config --cflags liblzf 2>/dev/null)
# SentencePiece exports an older protobuf, and each copy crashes on the other's symbols. So our copy
# is linked statically and kept out of the dynamic symbol table, in two ways because linkers differ.
PROTOBUF_LIBS ?= -l:libprotobuf.a -Wl,--exclude-libs,libprotobuf.a \
	-Wl,--version-script=src/formats/hide_protobuf.map

comma := ,
LIBRARY_CPPFLAGS := -DOMPI_SKIP_MPICXX $(addprefix -isystem ,$(ROOT_INCLUDES)) \
	$(patsubst -I%,-isystem %,$(filter-out -I/usr/include,$(MPI_CPPFLAGS) $(HDF5_CPPFLAGS) $(LZF_CPPFLAGS)))
LIBRARY_LIBS := $(addprefix -L,$(ROOT_LIBDIRS)) $(addprefix -Wl$(comma)-rpath$(comma),$(ROOT_LIBDIRS)) \
	$(MPI_LIBS) $(HDF5_LIBS) -lboost_program_options -lfmt -lxxhash -lz \
	-llzf -lzip -ljpeg -lpng -ltiff -lpcre2-8 -licuuc $(PROTOBUF_LIBS) -lsentencepiece -lsentencepiece_train
