// Launching an exported library's GPU kernels with the driver alone.

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <tvm/ffi/extra/c_env_api.h>

#include "library.h"

#define DRIVER_FUNCTIONS(X)                                                               \
  X(cuInit) X(cuDriverGetVersion) X(cuGetErrorName) X(cuCtxGetCurrent) X(cuCtxSetCurrent) \
  X(cuDevicePrimaryCtxRetain) X(cuModuleLoadData) X(cuModuleGetFunction)                  \
  X(cuFuncSetAttribute) X(cuLaunchKernelEx) X(cuTensorMapEncodeTiled) X(cuMemAlloc)       \
  X(cuMemFree) X(cuMemcpyHtoD) X(cuStreamSynchronize)
#include "driver.h"

#define CHECKED(name, ...)                                    \
  do {                                                        \
    CUresult status = driver.name(__VA_ARGS__);               \
    if (status) return refused(#name, status);                \
  } while (0)

enum { OLDEST_DRIVER = 13000, MOST_RANK = 5 };

const char autosched_driver[] = "libcuda.so.1";

static CUcontext _Atomic contexts[MOST_GPUS];
static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;

static _Thread_local struct {
  int device;
  bool has_switched;
  CUcontext former;
} current;

static int refused(const char* function, CUresult status) {
  const char* name = "an unknown error";
  driver.cuGetErrorName(status, &name);
  return autosched_fail("The CUDA driver answers %s to %s.", name, function);
}

// Calls `load` for one thread at a time.
static int alone(int (*load)(void*), void* what) {
  pthread_mutex_lock(&loading);
  int status = load(what);
  pthread_mutex_unlock(&loading);
  return status;
}

static int retain_context(void* unused) {
  if (contexts[current.device]) return 0;
  int version = 0;
  if (!load_driver() || driver.cuDriverGetVersion(&version) || version < OLDEST_DRIVER) {
    return autosched_fail("The kernel needs NVIDIA's driver for CUDA 13: version 580 or later.");
  }
  CUcontext context;
  CHECKED(cuInit, 0);
  CHECKED(cuDevicePrimaryCtxRetain, &context, current.device);
  contexts[current.device] = context;
  return 0;
}

// (kind, number)
PACKED(autosched_set_device) {
  int64_t device = arguments[1].v_int64;
  if (device < 0 || device >= MOST_GPUS) return autosched_fail("There is no GPU %ld.", device);
  current.device = device;
  if (!contexts[device] && alone(retain_context, 0)) return -1;
  CUcontext context;
  CHECKED(cuCtxGetCurrent, &context);
  if (context == contexts[device]) return 0;
  if (!current.has_switched) current.former = context;
  current.has_switched = true;
  CHECKED(cuCtxSetCurrent, contexts[device]);
  return 0;
}

PACKED(autosched_enter_gpu) {
  int status = ((TVMFFISafeCallType)self)(0, arguments, count, result);
  if (current.has_switched) driver.cuCtxSetCurrent(current.former);
  current.has_switched = false;
  return status;
}

static int load_function(void* self) {
  GpuKernel* kernel = self;
  CUmodule module = kernel->cubin->loaded[current.device];
  if (!module) {
    CUresult status = driver.cuModuleLoadData(&module, kernel->cubin->content);
    if (status == CUDA_ERROR_NO_BINARY_FOR_GPU) {
      return autosched_fail("The kernel is for %s, and GPU %d has another architecture.",
                            kernel->cubin->architecture, current.device);
    }
    if (status) return refused("cuModuleLoadData", status);
    kernel->cubin->loaded[current.device] = module;
  }
  CUfunction function;
  CHECKED(cuModuleGetFunction, &function, module, kernel->name);
  if (strpbrk(kernel->arguments, "abc")) {
    CHECKED(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
  }
  kernel->functions[current.device] = function;
  return 0;
}

typedef struct {
  GpuKernel* kernel;
  unsigned bytes;
} SharedMemory;

static int allow_shared_memory(void* self) {
  SharedMemory* wanted = self;
  _Atomic unsigned* allowed = &wanted->kernel->shared_bytes[current.device];
  if (wanted->bytes <= *allowed) return 0;
  CHECKED(cuFuncSetAttribute, wanted->kernel->functions[current.device],
          CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, wanted->bytes);
  *allowed = wanted->bytes;
  return 0;
}

PACKED(autosched_launch) {
  static const char SIDES[] = "xyzXYZabc";
  GpuKernel* kernel = self;
  unsigned sides[] = {1, 1, 1, 1, 1, 1, 1, 1, 1};
  SharedMemory shared = {kernel, 0};
  union {
    int32_t integer;
    float real;
  } narrowed[count];
  void* parameters[count];
  for (int n = 0; n < count; n++) {
    const TVMFFIAny* given = &arguments[n];
    parameters[n] = &narrowed[n];
    switch (kernel->arguments[n]) {
      case 'w': parameters[n] = (void*)&given->v_int64; break;
      case 'm': parameters[n] = given->v_ptr; break;
      case 'i': narrowed[n].integer = given->v_int64; break;
      case 'f': narrowed[n].real = given->v_float64; break;
      case 's': shared.bytes = given->v_int64; break;
      default:
        // As in TVM, a side of nothing counts as one.
        if (given->v_int64) sides[strchr(SIDES, kernel->arguments[n]) - SIDES] = given->v_int64;
    }
  }

  int device = current.device;
  if (!kernel->functions[device] && alone(load_function, kernel)) return -1;
  if (shared.bytes > kernel->shared_bytes[device] && alone(allow_shared_memory, &shared)) return -1;

  CUlaunchAttribute attributes[3];
  CUlaunchConfig config = {
      sides[0], sides[1], sides[2], sides[3], sides[4], sides[5], shared.bytes,
      TVMFFIEnvGetStream(kDLCUDA, device), attributes,
  };
  if (strpbrk(kernel->arguments, "abc")) {
    attributes[config.numAttrs++] = (CUlaunchAttribute){
        .id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
        .value.clusterDim = {sides[6], sides[7], sides[8]},
    };
  }
  if (kernel->is_dependent) {
    attributes[config.numAttrs++] = (CUlaunchAttribute){
        .id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
        .value.programmaticStreamSerializationAllowed = 1,
    };
  }
  if (kernel->is_cooperative) {
    attributes[config.numAttrs++] =
        (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE, .value.cooperative = 1};
  }
  CHECKED(cuLaunchKernelEx, &config, kernel->functions[device], parameters, 0);
  return 0;
}

// The arguments of TVM's runtime.cuTensorMapEncodeTiled, for elements that are "uintN" or "float32".
// One more argument may follow, which is the driver's own number for their type.
PACKED(autosched_encode_tensor_map) {
  const char* dtype = arguments[1].v_c_str;
  bool is_float = !strcmp(dtype, "float32");
  int bits = is_float ? 32 : strncmp(dtype, "uint", 4) ? 0 : atoi(dtype + 4);
  int rank = arguments[2].v_int64;
  bool is_typed = count == 4 * rank + 8;
  if (bits < 8 || bits > 64 || rank < 1 || rank > MOST_RANK || count - is_typed != 4 * rank + 7) {
    return autosched_fail("A library has no tensor map of %d dimensions of %s.", rank, dtype);
  }
  CUtensorMapDataType type = is_typed     ? arguments[count - 1].v_int64
                             : is_float   ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32
                             : bits == 8  ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                             : bits == 16 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                             : bits == 32 ? CU_TENSOR_MAP_DATA_TYPE_UINT32
                                          : CU_TENSOR_MAP_DATA_TYPE_UINT64;
  cuuint64_t extents[MOST_RANK], strides[MOST_RANK] = {0};
  cuuint32_t box[MOST_RANK], steps[MOST_RANK];
  const TVMFFIAny* next = arguments + 4;
  for (int n = 0; n < rank; n++) extents[n] = next++->v_int64;
  for (int n = 0; n < rank - 1; n++) strides[n] = next++->v_int64;
  for (int n = 0; n < rank; n++) box[n] = next++->v_int64;
  for (int n = 0; n < rank; n++) steps[n] = next++->v_int64;
  CHECKED(cuTensorMapEncodeTiled, arguments[0].v_ptr, type, rank, arguments[3].v_ptr, extents,
          strides, box, steps, next[0].v_int64, next[1].v_int64, next[2].v_int64, next[3].v_int64);
  return 0;
}

static int upload(void* self) {
  DeviceData* data = self;
  if (data->loaded[current.device]) return 0;
  CUdeviceptr memory;
  CHECKED(cuMemAlloc, &memory, data->bytes);
  // The copy may return before it has arrived, and other streams would not wait for it.
  CUresult status = driver.cuMemcpyHtoD(memory, data->content, data->bytes);
  if (status || (status = driver.cuStreamSynchronize(0))) {
    driver.cuMemFree(memory);
    return refused("cuMemcpyHtoD", status);
  }
  data->loaded[current.device] = (void*)memory;
  return 0;
}

PACKED(autosched_device_constants) {
  DeviceData* data = self;
  if (!data->loaded[current.device] && alone(upload, data)) return -1;
  return autosched_host_constants(data->loaded[current.device], 0, 0, result);
}
