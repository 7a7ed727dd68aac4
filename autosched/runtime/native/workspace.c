// Workspace on an NVIDIA GPU, as two packed functions that a kernel's host code calls.
//
// Memory comes from a stream-ordered pool. A small call would spend as long on that as on a launch,
// so a stream keeps a slot of memory between calls: what one call queues is over before what the
// next one queues touches memory. A slot is busy while a call is queueing, since two threads may
// share a stream.
//
// While a stream is being captured, large requests become nodes of the graph. Those would stand
// between kernels that could otherwise overlap, so small ones are lent to the graph for its life.
//
// Calling a kernel needs no C compiler, so workspace.ll is made from this. Run ./regenerate.

#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>
#include <tvm/ffi/extra/c_env_api.h>

#define DRIVER_FUNCTIONS(X)                                                          \
  X(cuCtxGetCurrent) X(cuDevicePrimaryCtxRetain) X(cuCtxSetCurrent)                  \
  X(cuStreamIsCapturing) X(cuStreamGetId) X(cuMemPoolCreate) X(cuMemPoolSetAttribute) \
  X(cuMemAllocFromPoolAsync) X(cuMemAllocAsync) X(cuMemFreeAsync) X(cuMemAlloc)      \
  X(cuStreamGetCaptureInfo) X(cuThreadExchangeStreamCaptureMode)                     \
  X(cuUserObjectCreate) X(cuUserObjectRelease) X(cuGraphRetainUserObject)
#include "driver.h"

enum { SLOTS = 16, SLOT_BYTES = 8 << 20, LEAST_LOAN = 256 << 10, MOST_DEVICES = 256 };

typedef struct {
  CUdeviceptr memory;
  unsigned long long stream;  // Its unique number: a handle may be given out again.
  int device;
  bool is_busy;
} Slot;

typedef struct Loan {
  struct Loan* next;
  CUdeviceptr memory;
  size_t bytes;
  cuuint64_t capture;
  CUstream stream;
  int device;
  bool is_busy;
  sem_t returned;  // The driver posts it once the graph and its instances are gone.
} Loan;

static Slot slots[SLOTS];
static Loan* loans;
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

// One that no graph has any more, or a new one.
static Loan* spare_loan(int device, size_t bytes) {
  size_t size = LEAST_LOAN;
  while (size < bytes) size *= 2;
  for (Loan* loan = loans; loan; loan = loan->next) {
    if (loan->device == device && loan->bytes == size && !sem_trywait(&loan->returned)) return loan;
  }
  Loan* loan = calloc(1, sizeof(Loan));
  if (!loan) return 0;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;  // The others forbid allocating.
  driver.cuThreadExchangeStreamCaptureMode(&mode);
  CUresult status = driver.cuMemAlloc(&loan->memory, size);
  driver.cuThreadExchangeStreamCaptureMode(&mode);
  if (status) return free(loan), (Loan*)0;
  sem_init(&loan->returned, 0, 0);
  loan->next = loans, loan->bytes = size, loan->device = device;
  return loans = loan;
}

// An idle one that this stream has in its capture, or a further one, or none.
static Loan* loan_for(int device, size_t bytes, CUstream stream) {
  CUstreamCaptureStatus status;
  cuuint64_t capture;
  CUgraph graph;
  if (driver.cuStreamGetCaptureInfo(stream, &status, &capture, &graph, 0, 0, 0)) return 0;
  if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return 0;
  for (Loan* loan = loans; loan; loan = loan->next) {
    bool is_own = loan->capture == capture && loan->stream == stream && loan->device == device;
    if (is_own && loan->bytes >= bytes && !loan->is_busy) return loan;
  }
  Loan* loan = spare_loan(device, bytes);
  if (!loan) return 0;
  loan->capture = -1;
  // A graph may outlive this code, so its destructor is the C library's.
  CUuserObject object;
  if (driver.cuUserObjectCreate(&object, &loan->returned, (CUhostFn)(void*)sem_post, 1,
                                CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)) {
    return sem_post(&loan->returned), (Loan*)0;
  }
  if (driver.cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE)) {
    return driver.cuUserObjectRelease(object, 1), (Loan*)0;
  }
  loan->capture = capture, loan->stream = stream;
  return loan;
}

static CUresult take(int device, size_t bytes, CUdeviceptr* memory) {
  if (!load_driver()) return CUDA_ERROR_NOT_INITIALIZED;
  ensure_context(device);
  CUstream stream = TVMFFIEnvGetStream(kDLCUDA, device);
  CUstreamCaptureStatus capture;
  if (driver.cuStreamIsCapturing(stream, &capture) || capture != CU_STREAM_CAPTURE_STATUS_NONE) {
    Loan* loan = bytes <= SLOT_BYTES ? loan_for(device, bytes, stream) : 0;
    if (!loan) return driver.cuMemAllocAsync(memory, bytes, stream);
    loan->is_busy = true;
    *memory = loan->memory;
    return CUDA_SUCCESS;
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
  Loan* loan = slot < slots + SLOTS ? 0 : loans;
  while (loan && loan->memory != memory) loan = loan->next;
  if (slot < slots + SLOTS) {
    slot->is_busy = false;
  } else if (loan) {
    loan->is_busy = false;
  } else {
    driver.cuMemFreeAsync(memory, TVMFFIEnvGetStream(kDLCUDA, arguments[0].v_int64));
  }
  pthread_mutex_unlock(&lock.mutex);
  return 0;
}
