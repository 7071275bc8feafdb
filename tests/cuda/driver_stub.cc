// A libcuda.so.1 that pretends to load kernels. That is all that the real cuDNN needs of a driver
// to build its plans.
namespace {

int GiveHandle(void** handle) {
  static int something = 0;
  *handle = &something;
  return 0;
}

}  // namespace

extern "C" {
int cuKernelGetFunction(void** handle) { return GiveHandle(handle); }
int cuLibraryGetKernel(void** handle) { return GiveHandle(handle); }
int cuLibraryLoadData(void** handle) { return GiveHandle(handle); }
int cuModuleGetFunction(void** handle) { return GiveHandle(handle); }
int cuModuleLoadData(void** handle) { return GiveHandle(handle); }

int cuFuncSetAttribute() { return 0; }
int cuKernelSetAttribute() { return 0; }
int cuLibraryUnload() { return 0; }
int cuModuleUnload() { return 0; }
}
