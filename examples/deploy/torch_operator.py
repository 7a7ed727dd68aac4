"""Makes matmul.so a PyTorch operator, with PyTorch and apache-tvm-ffi alone."""

import torch
import tvm_ffi

kernel = tvm_ffi.load_module("./matmul.so")["matmul"]


@torch.library.custom_op("deployed::matmul", mutates_args=())
def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    kernel(a.contiguous(), b.contiguous(), c := allocate(a, b))
    return c


@matmul.register_fake
def allocate(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a.new_empty(a.shape[0], b.shape[1])


a, b = torch.randn(20, 32), torch.randn(32, 48)
layer = torch.compile(lambda a, b: matmul(a, b).relu(), backend="aot_eager", fullgraph=True)
torch.testing.assert_close(layer(a, b), (a @ b).relu())
