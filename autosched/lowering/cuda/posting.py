"""Words of 64 bits that one block writes while another reads them, each whole."""

from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call

from autosched.tir import ir

_POST = """__forceinline__ __device__ void post_word(void* at, unsigned long long word) {
  asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" :: "l"(at), "l"(word) : "memory");
}
"""
_POLL = """__forceinline__ __device__ unsigned long long poll_word(const void* at) {
  unsigned long long word;
  asm volatile("ld.relaxed.gpu.global.b64 %0, [%1];" : "=l"(word) : "l"(at) : "memory");
  return word;
}
"""


def post_word(place: ir.Expr, word: ir.Expr) -> ir.Stmt:
    address = tirx.address_of(place)
    return tirx.Evaluate(cuda_func_call("post_word", address, word, source_code=_POST))


def poll_word(place: ir.Expr) -> ir.Expr:
    address = tirx.address_of(place)
    return cuda_func_call("poll_word", address, source_code=_POLL, return_type="uint64")
