// Stands in for libcuda.so.1. cuDNN compiles some engines with NVRTC and hands the code to the
// driver, so planning needs one that accepts code. Every other call reports that it is a stub.

namespace {

constexpr int success = 0;        // CUDA_SUCCESS
constexpr int stub_library = 34;  // CUDA_ERROR_STUB_LIBRARY

int give_handle(void** handle) {
  static char anything;
  *handle = &anything;
  return success;
}

}  // namespace

extern "C" {

int cuLibraryLoadData(void** library) {
  return give_handle(library);
}

int cuLibraryGetKernel(void** kernel) {
  return give_handle(kernel);
}

int cuLibraryUnload() {
  return success;
}

#define STUB(name)       \
  int name() {           \
    return stub_library; \
  }

// cuDNN looks these up when it starts.
STUB(cuCtxGetCurrent)
STUB(cuCtxGetLimit)
STUB(cuCtxPopCurrent)
STUB(cuCtxPushCurrent)
STUB(cuDeviceGet)
STUB(cuDeviceGetCount)
STUB(cuDriverGetVersion)
STUB(cuGetErrorName)
STUB(cuGetErrorString)
STUB(cuKernelGetAttribute)
STUB(cuKernelSetAttribute)
STUB(cuLaunchCooperativeKernel)
STUB(cuLaunchKernel)
STUB(cuLaunchKernelEx)
STUB(cuLibraryLoadFromFile)
STUB(cuLinkAddData)
STUB(cuLinkComplete)
STUB(cuLinkCreate)
STUB(cuLinkDestroy)
STUB(cuOccupancyMaxPotentialClusterSize)
STUB(cuStreamGetCtx)
}
