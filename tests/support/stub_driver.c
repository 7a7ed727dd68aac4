// Stands in for libcuda and libcudart, with two GPUs. It runs nothing, and reports each launch.

#include <cuda.h>
#include <string.h>

// It is given the configuration, the kernel's name and its parameters.
void (*on_launch)(const CUlaunchConfig*, const char*, void**);
long current_device = -1, version = 13000, load_status, uploaded;

typedef struct {
  char name[128];
  long device;
  int shared_bytes;
} Function;

static Function functions[256];
static int function_count;

int cudaSetDevice(int device) { return current_device = device, 0; }
int cudaGetDevice(int* device) { return *device = current_device < 0 ? 0 : current_device, 0; }
CUresult cuDriverGetVersion(int* found) { return *found = version, 0; }
CUresult cuCtxGetCurrent(CUcontext* found) { return *found = (void*)(current_device + 1), 0; }
CUresult cuCtxSetCurrent(CUcontext context) { return current_device = (long)context - 1, 0; }

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return *context = (void*)(device + 1L), 0;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  *module = (void*)(current_device + 1);
  return memcmp(image, "\177ELF", 4) ? CUDA_ERROR_INVALID_IMAGE : load_status;
}

CUresult cuModuleGetFunction(CUfunction* found, CUmodule module, const char* name) {
  Function* function = &functions[function_count++];
  strcpy(function->name, name);
  function->device = (long)module - 1;
  function->shared_bytes = 48 << 10;
  return *found = (void*)function, 0;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  if (which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
    ((Function*)function)->shared_bytes = value;
  }
  return 0;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction given, void** parameters, void** extra) {
  Function* function = (Function*)given;
  if (function->device != current_device) return CUDA_ERROR_INVALID_HANDLE;
  if (config->sharedMemBytes > function->shared_bytes) return CUDA_ERROR_INVALID_VALUE;
  on_launch(config, function->name, parameters);
  return 0;
}

// The map is a checksum of all that describes it.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* extents, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  *map = (CUtensorMap){{(long)address, type, rank, interleave, swizzle, promotion, fill}};
  for (int n = 0; n < rank; n++) {
    cuuint64_t stride = n + 1 < rank ? strides[n] : 0;
    map->opaque[8 + n] = ((extents[n] * 1000003 + stride) * 1000003 + box[n]) * 1000003 + steps[n];
  }
  return 0;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) { return *status = 0; }
CUresult cuStreamGetId(CUstream stream, unsigned long long* id) { return *id = (long)stream, 0; }
CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* given) { return *pool = (void*)8, 0; }

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* at, size_t bytes, CUmemoryPool pool, CUstream stream) {
  return *at = 1L << 40, 0;
}

CUresult cuMemAlloc(CUdeviceptr* at, size_t bytes) { return *at = (current_device + 2) << 40, 0; }

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) {
  while (bytes--) uploaded += ((const unsigned char*)from)[bytes];
  return 0;
}
