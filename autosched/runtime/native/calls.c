// How host code finds the functions that it calls.

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "library.h"

// tvm_ffi's loader would set these, but a library may also be linked into a program.
void* __TVMFFIFunctionCall = TVMFFIFunctionCall;
void* __TVMFFIHandleInitOnce = TVMFFIHandleInitOnce;

int autosched_fail(const char* format, ...) {
  char message[512];
  va_list values;
  va_start(values, format);
  vsnprintf(message, sizeof message, format, values);
  va_end(values);
  TVMFFIErrorSetRaisedFromCStr("RuntimeError", message);
  return -1;
}

// Among the caller's own callees, or else among the process's packed functions.
static int look_up(const Callee* callees, const char* name, TVMFFIObjectHandle* found) {
  for (const Callee* each = callees; each->name; each++) {
    if (!strcmp(each->name, name)) return TVMFFIFunctionCreate(each->self, each->call, 0, found);
  }
  TVMFFIByteArray key = {name, strlen(name)};
  if (TVMFFIFunctionGetGlobal(&key, found)) return -1;
  return *found ? 0 : autosched_fail("The kernel calls %s, which is not registered.", name);
}

void* autosched_look_up = look_up;

PACKED(autosched_host_constants) {
  result->type_index = kTVMFFIOpaquePtr;
  result->v_ptr = self;
  return 0;
}
