"""Choosing how a tile program's groups are put to work."""

from collections.abc import Mapping

from tvm import tirx

from autosched.errors import ScheduleError
from autosched.hardware import Hardware
from autosched.intrinsics import Intrinsic
from autosched.intrinsics.roles import roles_on
from autosched.layout.banks import LINE_BYTES, SWIZZLE_PERIOD_BYTES
from autosched.lowering.chains.cooperative import lower_cooperative_chain
from autosched.lowering.chains.frame import Frame
from autosched.lowering.chains.merged import MergedChains
from autosched.lowering.chains.specialised import SpecialisedChain
from autosched.lowering.chains.vectors import vector_chain
from autosched.lowering.tile_ir.reading import read_kernel
from autosched.lowering.tiles.cluster_sums import in_parts
from autosched.lowering.tiles.cooperative import lower_cooperative
from autosched.lowering.tiles.emitter import Emitter
from autosched.lowering.tiles.serial import lower_serial
from autosched.lowering.tiles.skipping import in_one_batch
from autosched.lowering.tiles.specialised import Specialised
from autosched.lowering.tiles.storage import Arena
from autosched.steps import marks
from autosched.tir import ir


def lower_tiles(nest: ir.Stmt, hardware: Hardware, intrinsics: Mapping[str, Intrinsic]) -> ir.Stmt:
    """A tile program as plain statements over flat buffers."""
    whole = None
    if str(nest.block.annotations[marks.TILES]) == marks.PROLOGUE:
        whole, nest = nest.block, tirx.stmt_list(nest.block.body)[-1]
    kernel, emitter = read_kernel(nest, intrinsics), Emitter(hardware)
    kernel = in_parts(kernel) if kernel.work.parts > 1 else kernel
    intrinsic, work = kernel.intrinsic, kernel.work
    if whole is not None and (intrinsic.roles is None or kernel.loop.between):
        raise ScheduleError(f"Only a product with roles can have a prologue, not {kernel.name}.")
    for used in (dot.intrinsic for dot in kernel.loop.dots):
        if missing := used.requires - hardware.features:
            raise ScheduleError(f"{used.name} needs {sorted(missing)}; {hardware.name} lacks it.")
    for var, extent, _ in (*(axis for axis, _ in work.entering), *work.loops):
        emitter.know(var, extent)
    emitter.know(kernel.loop.var, kernel.loop.extent)
    if work.hoists and not kernel.loop.between:
        kernel = in_one_batch(emitter, kernel)
    if kernel.loop.between and not hardware.is_gpu:
        return vector_chain(emitter, kernel)
    if kernel.loop.between:
        arena, frame = Arena(intrinsic.a.scope, SWIZZLE_PERIOD_BYTES), Frame(emitter, kernel)
        body = (
            (MergedChains if frame.is_merged else SpecialisedChain)(frame, arena).emit()
            if intrinsic.roles
            else lower_cooperative_chain(frame, arena)
        )
    elif intrinsic.roles is not None:
        arena = Arena(intrinsic.a.scope, SWIZZLE_PERIOD_BYTES)
        body = Specialised(emitter, kernel, arena, whole).emit()
    elif hardware.is_gpu:
        arena = Arena(intrinsic.a.scope, LINE_BYTES)
        body = lower_cooperative(emitter, kernel, arena, roles_on(hardware, intrinsics.values()))
    else:
        body = lower_serial(emitter, kernel, arena := Arena(intrinsic.a.scope, 64))
    arena.check(hardware)
    return ir.sequence([*emitter.declarations(), body])
