// What an exported library has in place of TVM's runtime. Its generated library.c fills these in.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <tvm/ffi/c_api.h>

#define EXPORTED __attribute__((visibility("default")))
#define PACKED(name) \
  int name(void* self, const TVMFFIAny* arguments, int32_t count, TVMFFIAny* result)

// A packed function that host code calls by name. A list of them ends with one that has none.
typedef struct {
  const char* name;
  TVMFFISafeCallType call;
  void* self;
} Callee;

// Raises a RuntimeError, and gives -1.
__attribute__((format(printf, 1, 2))) int autosched_fail(const char* format, ...);

// An instruction set: a bit of what CPUID answers, or on Arm of an auxiliary vector's entry.
typedef struct {
  const char* name;
  unsigned leaf, subleaf, answer, bit;
  unsigned state;  // The bits of XCR0 by which the system says that it saves its registers.
} Extension;

typedef struct {
  const char* name;
  const Extension* extensions;  // They end with one that has no name.
  _Atomic bool is_checked;
} Processor;

int autosched_check_processor(Processor* processor);
// Gives the pointer that is its `self`.
PACKED(autosched_host_constants);

enum { MOST_GPUS = 64 };

// A cubin or a function's constants, which each GPU gets when it first needs them.
typedef struct {
  const unsigned char* content;
  size_t bytes;
  const char* architecture;
  void* _Atomic loaded[MOST_GPUS];
} DeviceData;

typedef struct {
  DeviceData* cubin;
  const char* name;
  // A letter for each argument. First the kernel's own: `w` is 64 bits wide, `i` a 32-bit integer,
  // `f` a float and `m` a tensor map. Then the launch's: `xyz` are the grid's sides, `XYZ` a
  // block's, `abc` a cluster's, and `s` the bytes of shared memory.
  const char* arguments;
  bool is_dependent, is_cooperative;
  void* _Atomic functions[MOST_GPUS];
  _Atomic unsigned shared_bytes[MOST_GPUS];
} GpuKernel;

// Calls `self`, and then gives the thread its former CUDA context back.
PACKED(autosched_enter_gpu);
PACKED(autosched_set_device);
PACKED(autosched_encode_tensor_map);
// Its `self` is a GpuKernel.
PACKED(autosched_launch);
// Its `self` is a DeviceData. It gives their address on the current GPU.
PACKED(autosched_device_constants);
PACKED(__tvm_ffi_autosched_take_workspace);
PACKED(__tvm_ffi_autosched_give_back_workspace);
