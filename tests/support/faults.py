"""Intrinsics that misbehave in known ways."""

from dataclasses import replace

import pytest
from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call

import autosched
from autosched import ir
from autosched.intrinsics.catalog import SHIPPED
from autosched.measure import measurer
from autosched.search import Evolution
from autosched.steps import marks

SOUND = {"cpu": SHIPPED["cpu.vector.float32"], "cuda": SHIPPED["nvidia.fma.float32"]}


def faulty(target, fault):
    """The target's plain intrinsic, with a fault in it."""
    sound = SOUND[target]

    def on_gpu(code):
        source = f"__device__ void fault_{fault}() {{ {code} }}\n"
        return tirx.Evaluate(cuda_func_call(f"fault_{fault}", source_code=source))

    def emit(c, a, b):
        if fault == "build_error":
            raise ValueError("this intrinsic cannot be emitted")
        if fault == "wrong_result":
            return c.store(c[0] + a[0] * b[0])
        if target == "cpu":
            extra = tirx.Evaluate(
                tirx.call_extern("int32", {"crash": "abort", "timeout": "pause"}[fault])
            )
        else:
            extra = on_gpu(
                {"run_error": "*(volatile int*)8 = 1;", "timeout": "while (clock64()) {}"}[fault]
            )
        return ir.sequence([extra, sound.emit(c, a, b)])

    return replace(sound, name=f"test.{fault}", emit=emit)


def tune_with_one_fault(func, target, fault, log):
    """Eight trials, the third of which uses a faulty intrinsic."""
    propose = Evolution.propose

    def with_fault(self, count):
        traces = propose(self, count)
        for step in traces[2].steps:
            if step[0] == "annotate" and marks.INTRINSIC in step[2]:
                step[2][marks.INTRINSIC] = f"test.{fault}"
        return traces

    # Too slow to be chosen, so that it is known to the builders and used nowhere else.
    intrinsics = [SOUND[target], replace(faulty(target, fault), rate=0)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Evolution, "propose", with_fault)
        patch.setattr(measurer, "FIRST_RUN_TIMEOUT", 3)
        return autosched.tune(func, target, trials=8, log=log, intrinsics=intrinsics)
