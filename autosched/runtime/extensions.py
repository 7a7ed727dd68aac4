"""How a library asks the processor whether it has each instruction set."""

from autosched.hardware import Hardware
from autosched.hardware.cpu import vector_extensions

_EAX, _EBX, _ECX, _EDX = range(4)
_AVX, _AVX512, _AMX = 0x6, 0xE6, 0x60000
_AT_HWCAP, _AT_HWCAP2 = 16, 26
# For x86: CPUID's leaf, subleaf and register, and the bits of XCR0.
_BITS = {
    (1, 0, _ECX, 0): {"sse3": 0, "sse4.1": 19, "sse4.2": 20},
    (1, 0, _ECX, _AVX): {"fma": 12, "avx": 28},
    (7, 0, _EBX, _AVX): {"avx2": 5},
    (7, 0, _EBX, _AVX512): {
        "avx512f": 16, "avx512dq": 17, "avx512ifma": 21, "avx512cd": 28, "avx512bw": 30,
        "avx512vl": 31,
    },
    (7, 0, _ECX, _AVX512): {
        "avx512vbmi": 1, "avx512vbmi2": 6, "avx512vnni": 11, "avx512bitalg": 12,
        "avx512vpopcntdq": 14,
    },
    (7, 0, _EDX, _AVX512): {"avx512fp16": 23},
    (7, 0, _EDX, _AMX): {"amx-bf16": 22, "amx-tile": 24, "amx-int8": 25},
    (7, 1, _EAX, _AVX): {"avxvnni": 4, "avxifma": 23},
    (7, 1, _EAX, _AVX512): {"avx512bf16": 5},
    (7, 1, _EAX, _AMX): {"amx-fp16": 21},
    (7, 1, _EDX, _AVX): {"avxvnniint8": 4, "avxneconvert": 5, "avxvnniint16": 10},
    (0x80000001, 0, _ECX, _AVX): {"fma4": 16},
    (_AT_HWCAP, 0, 0, 0): {"dotprod": 20, "sve": 22},
    (_AT_HWCAP2, 0, 0, 0): {"sve2": 1, "i8mm": 13},
}  # fmt: skip


def extensions_of(hardware: Hardware) -> list[tuple[str, int, int, int, int, int]]:
    """As native/library.h has them."""
    used = vector_extensions(hardware)
    return sorted(
        (name, leaf, subleaf, answer, bit, state)
        for (leaf, subleaf, answer, state), bits in _BITS.items()
        for name, bit in bits.items()
        if name in used
    )
