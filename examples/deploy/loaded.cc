// Calls a library that is loaded at run time. A refusal is thrown as a tvm::ffi::Error.

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>

#include <iostream>
#include <vector>

struct Matrix {
  Matrix(int64_t rows, int64_t columns, float value)
      : shape{rows, columns}, values(rows * columns, value) {}

  int64_t shape[2];
  std::vector<float> values;
  DLTensor tensor{values.data(), {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, nullptr, 0};
};

int main() {
  tvm::ffi::Module library = tvm::ffi::Module::LoadFromFile("./matmul.so");
  tvm::ffi::Function matmul = library->GetFunction("matmul").value();

  Matrix a(100, 32, 1), b(32, 48, 2), c(100, 48, 0);
  matmul(&a.tensor, &b.tensor, &c.tensor);
  std::cout << "c[0][0] = " << c.values[0] << "\n";
}
