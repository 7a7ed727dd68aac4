"""`extract`, `tune` and `ApplyLog`."""

from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from autosched.building.shapes import ShapesLike
from autosched.errors import AutoschedError, AutoschedWarning, WorkloadError
from autosched.hardware import TargetLike, describe
from autosched.intrinsics.catalog import IntrinsicsLike, check_portable, select
from autosched.logs import DEFAULT_LOG, LogPath
from autosched.relax.kernels import Kernels, ModelKernel
from autosched.relax.linking import as_module, prepare
from autosched.relax.regions import Rewriter
from autosched.relax.settings import Settings
from autosched.relax.sizes import read_model_shapes
from autosched.tir.relaxations import Relaxations

# An exception leaves a pass through TVM, which makes a RuntimeError of any class it does not know.
for _raised in (*AutoschedError.__subclasses__(), AutoschedWarning):
    tvm_ffi.register_error(f"autosched.{_raised.__name__}", _raised)


def extract(
    mod: tvm.IRModule, target: TargetLike, *, shapes: ShapesLike = None
) -> list[ModelKernel]:
    """The model's distinct kernels after fusion, in the order of their first launches."""
    return _kernels_of(mod, target, DEFAULT_LOG, shapes).listed


def tune(
    mod: tvm.IRModule,
    target: TargetLike,
    *,
    time_limit: float | None = None,
    log: LogPath = DEFAULT_LOG,
    shapes: ShapesLike = None,
    **options: Any,
) -> list[ModelKernel]:
    """Tune the model's kernels under one budget. Other options are those of `autosched.tune`."""
    kernels = _kernels_of(mod, target, log, shapes)
    if not kernels.listed:
        raise WorkloadError(
            "The module has no kernel to tune. If its sizes are symbolic, give them values with "
            "relax.transform.BindSymbolicVars."
        )
    kernels.tune(time_limit, **options)
    return kernels.listed


@tvm.transform.module_pass(opt_level=0, name="autosched.ApplyLog")
class ApplyLog:
    """A pass that fuses a model and links the log's best kernels in, ready for `tvm.compile`.

    Afterwards `kernels` says which of them were tuned, and `left` counts the operators that TVM's
    own pipeline still has to compile.
    """

    def __init__(
        self,
        target: TargetLike,
        log: LogPath = DEFAULT_LOG,
        *,
        tf32: bool = False,
        deterministic: bool = True,
        intrinsics: IntrinsicsLike = None,
        require_tuned: bool = False,
        shapes: ShapesLike = None,
    ) -> None:
        describe(target)
        self._target, self._log, self._shapes = target, log, shapes
        self._allowed = Relaxations.of_options(tf32, deterministic)
        check_portable(chosen := select(intrinsics))
        self._settings = Settings(chosen, require_tuned)
        self.kernels: list[ModelKernel] = []
        self.left: dict[str, int] = {}

    def transform_module(self, mod: tvm.IRModule, context: Any) -> tvm.IRModule:
        hints = read_model_shapes(accepted := _accepted(mod), self._shapes)
        kernels = Kernels(self._target, self._log, self._settings, self._allowed, hints)
        prepare(kernels.hardware)
        rewriter = Rewriter(accepted, kernels.hardware, kernels.add, fold=True)
        result = relax.transform.DeadCodeElimination()(
            relax.transform.Normalize()(rewriter.module())
        )
        linked = list(map(as_module, kernels.build().values()))
        self.kernels, self.left = kernels.listed, dict(rewriter.left)
        return result.with_attr("external_mods", [*(mod.get_attr("external_mods") or ()), *linked])


def _kernels_of(mod: tvm.IRModule, target: TargetLike, log: LogPath, shapes: ShapesLike) -> Kernels:
    kernels = Kernels(target, log, hints=read_model_shapes(mod := _accepted(mod), shapes))
    Rewriter(mod, kernels.hardware, kernels.add, fold=False).module()
    return kernels


def _accepted(mod: tvm.IRModule) -> tvm.IRModule:
    if not isinstance(mod, tvm.IRModule):
        raise WorkloadError(
            f"Expected an IRModule of Relax functions, not a {type(mod).__name__}. Import the "
            "model with autosched.torch.to_relax or one of tvm.relax.frontend's importers."
        )
    if not any(isinstance(func, relax.Function) for func in mod.functions.values()):
        raise WorkloadError("The module has no Relax function. For a PrimFunc, use autosched.tune.")
    return relax.transform.DeadCodeElimination()(mod)
