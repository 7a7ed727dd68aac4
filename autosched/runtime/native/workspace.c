// Workspace on an NVIDIA GPU, as two packed functions that a kernel's host code calls.
//
// Memory comes from a stream-ordered pool, or from the graph while its stream is being captured. A
// small call would spend as long on that as on a launch, so a stream keeps a slot of memory between
// calls: what one call queues is over before what the next one queues begins. A slot is busy while
// a call is queueing, since two threads may share a stream.
//
// Calling a kernel needs no C compiler, so workspace.ll is made from this. Run ./regenerate.

#include <pthread.h>
#include <tvm/ffi/extra/c_env_api.h>

#define DRIVER_FUNCTIONS(X)                                                          \
  X(cuCtxGetCurrent) X(cuDevicePrimaryCtxRetain) X(cuCtxSetCurrent)                  \
  X(cuStreamIsCapturing) X(cuStreamGetId) X(cuMemPoolCreate) X(cuMemPoolSetAttribute) \
  X(cuMemAllocFromPoolAsync) X(cuMemAllocAsync) X(cuMemFreeAsync)
#include "driver.h"

enum { SLOTS = 16, SLOT_BYTES = 8 << 20, MOST_DEVICES = 256 };

typedef struct {
  CUdeviceptr memory;
  unsigned long long stream;  // Its unique number: a handle may be given out again.
  int device;
  bool is_busy;
} Slot;

static Slot slots[SLOTS];
static CUmemoryPool pools[MOST_DEVICES];
static union {
  char room[128];  // For any processor's mutex, since one workspace.ll serves them all.
  pthread_mutex_t mutex;
} lock;

// A thread that has no context gets the device's own.
static void ensure_context(int device) {
  CUcontext context = 0;
  driver.cuCtxGetCurrent(&context);
  if (!context && !driver.cuDevicePrimaryCtxRetain(&context, device)) {
    driver.cuCtxSetCurrent(context);
  }
}

static CUresult from_pool(int device, size_t bytes, CUstream stream, CUdeviceptr* memory) {
  if (!pools[device]) {
    CUmemPoolProps properties = {
        .allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
        .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device},
    };
    CUmemoryPool pool;
    CUresult status = driver.cuMemPoolCreate(&pool, &properties);
    if (status) return status;
    // By default a pool hands its memory back at every synchronisation.
    cuuint64_t kept = UINT64_MAX;
    driver.cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &kept);
    pools[device] = pool;
  }
  return driver.cuMemAllocFromPoolAsync(memory, bytes, pools[device], stream);
}

// The stream's own idle slot, or a new one, or none.
static Slot* slot_for(int device, CUstream stream) {
  unsigned long long number;
  if (driver.cuStreamGetId(stream, &number)) return 0;
  for (Slot* slot = slots; slot < slots + SLOTS; slot++) {
    if (!slot->memory) {
      CUdeviceptr memory;
      if (from_pool(device, SLOT_BYTES, stream, &memory)) return 0;
      *slot = (Slot){memory, number, device, false};
    }
    if (slot->stream == number && slot->device == device && !slot->is_busy) return slot;
  }
  return 0;
}

static CUresult take(int device, size_t bytes, CUdeviceptr* memory) {
  if (!load_driver()) return CUDA_ERROR_NOT_INITIALIZED;
  ensure_context(device);
  CUstream stream = TVMFFIEnvGetStream(kDLCUDA, device);
  CUstreamCaptureStatus capture;
  if (driver.cuStreamIsCapturing(stream, &capture) || capture != CU_STREAM_CAPTURE_STATUS_NONE) {
    return driver.cuMemAllocAsync(memory, bytes, stream);
  }
  Slot* slot = bytes <= SLOT_BYTES ? slot_for(device, stream) : 0;
  if (!slot) return from_pool(device, bytes, stream, memory);
  slot->is_busy = true;
  *memory = slot->memory;
  return CUDA_SUCCESS;
}

// (device, bytes) gives a pointer.
int __tvm_ffi_autosched_take_workspace(void* self, const TVMFFIAny* arguments, int32_t count,
                                       TVMFFIAny* result) {
  CUdeviceptr memory;
  pthread_mutex_lock(&lock.mutex);
  CUresult status = take(arguments[0].v_int64, arguments[1].v_int64, &memory);
  pthread_mutex_unlock(&lock.mutex);
  if (status == CUDA_ERROR_OUT_OF_MEMORY) {
    TVMFFIErrorSetRaisedFromCStr("MemoryError", "The GPU has no room for the kernel's workspace.");
    return -1;
  }
  if (status) {
    TVMFFIErrorSetRaisedFromCStr("RuntimeError", "The CUDA driver gave no workspace.");
    return -1;
  }
  result->type_index = kTVMFFIOpaquePtr;
  result->v_ptr = (void*)memory;
  return 0;
}

// (device, pointer), after the last launch.
int __tvm_ffi_autosched_give_back_workspace(void* self, const TVMFFIAny* arguments, int32_t count,
                                            TVMFFIAny* result) {
  CUdeviceptr memory = (CUdeviceptr)arguments[1].v_ptr;
  pthread_mutex_lock(&lock.mutex);
  Slot* slot = slots;
  while (slot < slots + SLOTS && slot->memory != memory) slot++;
  if (slot < slots + SLOTS) {
    slot->is_busy = false;
  } else {
    driver.cuMemFreeAsync(memory, TVMFFIEnvGetStream(kDLCUDA, arguments[0].v_int64));
  }
  pthread_mutex_unlock(&lock.mutex);
  return 0;
}
