"""Using a record on another device than the one that it was tuned on."""

from dataclasses import replace

from tvm import tirx

from autosched.analysis.sizes import specialise
from autosched.building.from_record import variants_of
from autosched.hardware import Hardware
from autosched.logs import Device, Dispatch
from autosched.steps import Step, apply_steps, marks
from autosched.tir import ir


def fitted_steps(
    func: tirx.PrimFunc, steps: list[Step], tuned_on: Device, hardware: Hardware
) -> list[Step]:
    """Persistent blocks keep their number on each SM. With too many, some would wait for a whole
    second round; with too few, SMs would stand idle."""
    if not hardware.is_gpu or tuned_on.cores in (hardware.cores, 0):
        return steps
    tiles: dict[int, int] = {}
    for loop in ir.find(apply_steps(func, steps).mod["main"].body, tirx.For):
        if grid := int(loop.annotations.get(marks.GRID, 0)):
            tiles[grid] = min(count := ir.extent_of(loop.extent), tiles.get(grid, count))

    def fitted(grid: int, cluster: int) -> int:
        if not 0 < grid < tiles.get(grid, 0):
            return grid
        slots = -(-grid // tuned_on.cores) * hardware.cores
        return max(1, min(slots, tiles[grid]) // cluster) * cluster

    def with_grid(step: Step) -> Step:
        key = {"annotate": marks.GRID, "fuse_chain": "grid"}.get(step[0])
        if key is None or key not in (notes := step[-1]):
            return step
        return [*step[:-1], notes | {key: fitted(notes[key], notes.get(marks.CLUSTER, 1))}]

    return list(map(with_grid, steps))


def fitted_dispatch(func: tirx.PrimFunc, dispatch: Dispatch, hardware: Hardware) -> Dispatch:
    if dispatch.device.cores == hardware.cores:
        return dispatch
    variants = [
        each | {"steps": fitted_steps(specialise(func, at), steps, dispatch.device, hardware)}
        for each, (at, steps) in zip(dispatch.variants, variants_of(func, dispatch), strict=True)
    ]
    return replace(dispatch, variants=variants)
