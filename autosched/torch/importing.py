"""`to_relax`."""

import torch
import tvm
from torch.export.graph_signature import OutputKind

from autosched.errors import ArgumentError, WorkloadError, summary
from autosched.torch.converters import Importer
from autosched.torch.decompositions import decompositions, for_symbolic_sizes
from autosched.torch.guarded import closed_on_failure
from autosched.torch.positions import spell_out_positions


def to_relax(program: torch.export.ExportedProgram) -> tvm.IRModule:
    """The program as a Relax module, with its weights as constants. `main` returns a tuple."""
    if not isinstance(program, torch.export.ExportedProgram):
        raise ArgumentError(
            f"to_relax takes what torch.export.export returns, not a {type(program).__name__}."
        )
    table = for_symbolic_sizes() if program.range_constraints else dict(decompositions())
    program = program.run_decompositions(table)
    spell_out_positions(program.graph)
    try:
        for each in program.graph_signature.output_specs:
            if each.kind != OutputKind.USER_OUTPUT and each.target:
                raise WorkloadError(f"it changes {each.target} in place")
        with closed_on_failure(importer := Importer()):
            return importer.from_exported_program(program, False, False, False, None)
    except (WorkloadError, AssertionError, NotImplementedError, ValueError) as error:
        raise WorkloadError(
            f"The program cannot be imported: {summary(error).rstrip('.')}. "
            'torch.compile(model, backend="autosched") leaves such parts to PyTorch.'
        ) from error
