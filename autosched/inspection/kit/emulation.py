"""Running what an intrinsic emits on models of the machine's instructions."""

import numpy as np

from autosched.errors import summary
from autosched.inspection.emulator import NoModel, emulate
from autosched.inspection.emulator.machine import Array
from autosched.inspection.kit.probes import Probe
from autosched.inspection.kit.report import Verdict
from autosched.layout import Layout
from autosched.reference import Bounds


def check_emulated(probes: list[Probe]) -> Verdict:
    elements = 0
    for probe in probes:
        case = probe.cases()[0]
        arrays = [array.copy() for array in case.arguments]
        try:
            emulate(probe.schedule(), arrays, probe.hardware.target, [probe.intrinsic])
        except NoModel as name:
            return "skipped", f"there is no model of {name}; give the record one, in models="
        except Exception as error:
            return "failed", f"in {probe.title}, {type(error).__name__}: {summary(error)}"
        if wrong := _wrong_element(probe, arrays[-1], case.bounds[len(arrays) - 1]):
            return "failed", f"in {probe.title}, {wrong}"
        elements += arrays[-1].size
    return "passed", f"{elements} elements of {len(probes)} kernels agree with the loop nest"


def _wrong_element(probe: Probe, got: Array, bounds: Bounds) -> str | None:
    if (miss := bounds.first_miss(got.ravel())) is None:
        return None
    value, (row, column) = got.flat[miss], divmod(miss, got.shape[1])
    told, layout = bounds.describe("C", miss, value), probe.intrinsic.c.fragment
    if isinstance(layout, Layout):
        lane, number = layout.holder((row % layout.shape[0], column % layout.shape[1]))
        told += f"; the layout of c has it as value {number} of lane {lane}"
    low, high = (each.reshape(got.shape) for each in bounds)
    # A sum that is right for one other place points at the layouts, and not at the arithmetic.
    if len(places := np.argwhere((low <= value) & (value <= high))) == 1:
        told += f", and what it holds belongs at C[{places[0, 0]}, {places[0, 1]}]"
    return told
