// Calls a library that is linked into the program.

#include <stdio.h>
#include <tvm/ffi/c_api.h>

int __tvm_ffi_matmul(void* unused, const TVMFFIAny* arguments, int32_t count, TVMFFIAny* result);

static _Alignas(16) float a[16][32], b[32][48], c[16][48];

int main(void) {
  for (int k = 0; k < 32; k++) a[0][k] = 1, b[k][0] = 2;

  int64_t shapes[][2] = {{16, 32}, {32, 48}, {16, 48}};
  void* data[] = {a, b, c};
  DLTensor tensors[3];
  TVMFFIAny arguments[3], result = {0};
  for (int n = 0; n < 3; n++) {
    tensors[n] = (DLTensor){data[n], {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shapes[n]};
    arguments[n] = (TVMFFIAny){.type_index = kTVMFFIDLTensorPtr, .v_ptr = &tensors[n]};
  }

  if (__tvm_ffi_matmul(NULL, arguments, 3, &result)) {
    TVMFFIObjectHandle error;
    TVMFFIErrorMoveFromRaised(&error);
    TVMFFIByteArray message = ((TVMFFIErrorCell*)((TVMFFIObject*)error + 1))->message;
    fprintf(stderr, "%.*s\n", (int)message.size, message.data);
    TVMFFIObjectDecRef(error);
    return 1;
  }
  printf("c[0][0] = %g\n", c[0][0]);
  return 0;
}
