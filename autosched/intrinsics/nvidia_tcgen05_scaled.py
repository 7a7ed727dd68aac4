"""The block-scaled kinds of tcgen05: MXFP8, MXFP4 and NVFP4. Scales pass through tensor memory."""

from dataclasses import replace

from tvm import tirx

from autosched.intrinsics import hopper, ptx
from autosched.intrinsics.nvidia_tcgen05 import issue, shape_bits, tcgen05, tensor_memory
from autosched.intrinsics.records import BlockScales, Described, Fragment, Intrinsic, Operand
from autosched.layout import TileMemory
from autosched.tir import dtypes, ir

_CHUNK_ROWS, _IN_WORD, _CHUNK_COLUMNS = 128, 4, 4
"""One copy moves a word of scales for so many rows, into so many columns of tensor memory."""
_FORMATS = {"float8_e4m3fn": 0, "float8_e5m2": 1, "float4_e2m1fn": 1}


def _arrange(rows: int, columns: int, size: int, widest: int) -> TileMemory | None:
    """A chunk is 32 lines of 16 bytes, each with the words of four rows."""
    if rows % _CHUNK_ROWS or columns % _IN_WORD:
        return None
    return TileMemory(rows, columns, size, _IN_WORD, dealt=(32, _CHUNK_ROWS // 32))


def _describe(into: Fragment, base: ir.Expr, offset: ir.Expr, memory: TileMemory) -> ir.Stmt:
    """The chunk's descriptor, with no swizzle; and the first scale's byte in its word."""
    eight_lines, version = 8 * 16 // 16, 1 << 14
    words = hopper.descriptor_base(base) + offset // 16, eight_lines | version, offset % _IN_WORD
    return ir.sequence(into.store(ir.cast("int32", word), n) for n, word in enumerate(words))


def _copy(blocks: int, address: ir.Expr, scales: Fragment, chunks: int) -> ir.Stmt:
    """Only the first instruction that uses a word of scales copies it."""
    name = f"tcgen05.cp.cta_group::{blocks}.32x128b.warpx4"
    text = f"{{ .reg .b64 source; mov.b64 source, {{$1, $2}}; {name} [$0], source; }}"

    def one_chunk(n: int) -> ir.Stmt:
        start = scales[0] + n * _CHUNK_ROWS * _IN_WORD // 16
        arguments = address + n * _CHUNK_COLUMNS, start, scales[1]
        return ptx.instruction(name, text, list(map(ptx.integer, arguments)))

    return tirx.IfThenElse(scales[2] < 1, ir.sequence(map(one_chunk, range(chunks))), None)


def _scaled(name: str, kind: str, dtype: str, scale: str, block: int, blocks: int) -> Intrinsic:
    plain, bits = tcgen05("float8_e4m3fn", "float8_e4m3fn", blocks), dtypes.bits(dtype)
    text = f"tcgen05.mma.cta_group::{blocks}.kind::{kind}.block_scale.block{block}"

    def emit(
        c: Fragment, a: Fragment, b: Fragment, a_scales: Fragment, b_scales: Fragment
    ) -> ir.Stmt:
        fixed = _FORMATS[dtype] << 7 | _FORMATS[dtype] << 10 | (scale == "float8_e8m0fnu") << 23
        descriptor = a_scales[2] * (1 << 29) + b_scales[2] * (1 << 4)
        descriptor += fixed | shape_bits(blocks, c, a, b)
        places = c.spare, c.spare + _CHUNK_COLUMNS
        return ir.sequence(
            [
                _copy(blocks, places[0], a_scales, 1),
                _copy(blocks, places[1], b_scales, c.count * plain.shape[1] // _CHUNK_ROWS),
                issue(text, descriptor, c, a, b, *places),
            ]
        )

    values = Operand(dtype, hopper.described(transposes=bits == 8, version=1), scope=ptx.SHARED)
    scales = Operand(scale, Described(3, False, _arrange, _describe), scope=ptx.SHARED)
    return replace(
        plain,
        name=f"nvidia.tcgen05_scaled.{'pair' if blocks > 1 else 'shared'}.{name}",
        shape=(*plain.shape[:2], 256 // bits),
        a=values,
        b=values,
        scales=BlockScales(block, scales, scales),
        emit=emit,
        rate=plain.rate * 8 / bits,
        widths=(8, 16),
        memory=replace(tensor_memory(blocks), spare=3 * _CHUNK_COLUMNS),
        mnemonic=text,
    )


_KINDS = (
    ("mxfp8", "mxf8f6f4", "float8_e4m3fn", "float8_e8m0fnu", 32),
    ("mxfp8_e5m2", "mxf8f6f4", "float8_e5m2", "float8_e8m0fnu", 32),
    ("mxfp4", "mxf4", "float4_e2m1fn", "float8_e8m0fnu", 32),
    ("nvfp4", "mxf4nvf4", "float4_e2m1fn", "float8_e4m3fn", 16),
)

INTRINSICS = tuple(_scaled(*kind, blocks) for kind in _KINDS for blocks in (1, 2))
