"""Common operators as plain loop nests."""

from collections.abc import Callable

from tvm import tirx

from autosched.workloads.chains import attention, hstu_attention
from autosched.workloads.encoded import compress, scaled_matmul, sparse_linear
from autosched.workloads.gradients import attention_backward, hstu_attention_backward
from autosched.workloads.operators import (
    batch_matmul,
    conv2d,
    depthwise_conv2d,
    linear_gelu,
    matmul,
    quantized_linear,
    rms_norm,
    softmax,
)
from autosched.workloads.serving import grouped_matmul, paged_attention

__all__ = [
    "attention",
    "attention_backward",
    "batch_matmul",
    "compress",
    "conv2d",
    "depthwise_conv2d",
    "grouped_matmul",
    "hstu_attention",
    "hstu_attention_backward",
    "linear_gelu",
    "matmul",
    "paged_attention",
    "quantized_linear",
    "rms_norm",
    "scaled_matmul",
    "softmax",
    "sparse_linear",
]

NAMED: dict[str, Callable[[], tirx.PrimFunc]] = {
    "matmul": lambda: matmul(1024, 1024, 1024, "float32"),
    "gemm_4k": lambda: matmul(4096, 4096, 4096, layout="nt"),
    "gemm_4k_nn": lambda: matmul(4096, 4096, 4096, layout="nn"),
    "gemm_4k_tn": lambda: matmul(4096, 4096, 4096, layout="tn"),
    "gemm_4k_tt": lambda: matmul(4096, 4096, 4096, layout="tt"),
    "float8": lambda: matmul(4096, 4096, 4096, "float8_e4m3fn", "nt"),
    "decode_int4": lambda: quantized_linear(16, 14336, 4096),
    "sparse": lambda: sparse_linear(4096, 8192, 8192),
    "mxfp8": lambda: scaled_matmul(4096, 4096, 4096, "mxfp8"),
    "nvfp4": lambda: scaled_matmul(4096, 4096, 4096, "nvfp4"),
    "gemm_1k": lambda: matmul(1024, 1024, 1024, layout="nt"),
    "mlp_up": lambda: matmul(2048, 14336, 4096, "bfloat16", "nt"),
    "decode": lambda: matmul(16, 14336, 4096, layout="nt"),
    "ragged": lambda: matmul(1000, 3000, 2056),
    "bias_gelu": lambda: linear_gelu(8192, 3072, 768),
    "bmm": lambda: batch_matmul(96, 512, 512, 64, layout="nt"),
    "int8": lambda: matmul(4096, 4096, 4096, "int8", "nt"),
    "sgemm": lambda: matmul(2048, 2048, 2048, "float32"),
    "conv3x3": lambda: conv2d(32, 28, 28, 128, 128),
    "depthwise": lambda: depthwise_conv2d(32, 56, 56, 144),
    "softmax": lambda: softmax(8192, 4096),
    "rmsnorm": lambda: rms_norm(8192, 4096),
    "attention": lambda: attention(4, 16, 2048, 2048, 128),
    "causal": lambda: attention(4, 16, 2048, 2048, 128, causal=True),
    "window": lambda: attention(4, 16, 2048, 2048, 128, causal=True, window=512),
    "softcap": lambda: attention(4, 16, 2048, 2048, 128, softcap=50.0),
    "hstu": lambda: hstu_attention(128, 143_932, 2048, 4, 128),
}
"""The instances that the command line and the benchmarks know by name."""
