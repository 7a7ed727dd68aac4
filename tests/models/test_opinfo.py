"""Every operator that the backend takes, against eager over PyTorch's own samples.

Each gets one seeded sample, in one of a few dtypes. OPINFO_SAMPLES=20 takes so many in every one.
"""

import os
import re
from itertools import islice
from random import Random

import pytest

torch, _ = map(pytest.importorskip, ("torch", "expecttest"))

# Importing this would freeze cuDNN's switches for every other test.
with torch.backends.__allow_nonbracketed_mutation():
    from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree  # noqa: E402

from autosched.torch.decompositions import decompositions  # noqa: E402
from autosched.torch.taking import TAKEN, Operators  # noqa: E402
from tests.models.planning import Planned  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

SAMPLES, PARTS = int(os.environ.get("OPINFO_SAMPLES", 0)), 4
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 3e-2, torch.int64: 1e-4, torch.bool: 1e-4}
OTHERS = re.compile(
    r"_|fft|linalg\.(?!vector_norm|cross)|sparse|jiterator|signal|special|masked\.|(new_)?empty"
    r"|.*(rand|dropout|rrelu|lowrank|unique|resize|cholesky|histogram|svd|quantile|gradient)"
    r"|.*(grid_sample$|backward|multi_head|linear_cross)"
    r"|(lu|qr|ormqr|c?stft|istft|bernoulli|normal|multinomial|combinations|item|equal|allclose)\b"
)
"""No loop nests, random, undefined, or written in Python over other operators."""
NO_LOOP_NESTS = """
    _embedding_bag _fft_c2r _fft_r2c _local_scalar_dense _pdist_forward masked_scatter
    native_dropout nonzero rand randn randperm sym_numel sym_storage_offset
"""


def calls_of(info, dtype, rng):
    """Functions of tensors alone, each with its inputs and PyTorch's results."""
    samples = list(info.sample_inputs("cpu", dtype))
    for sample in rng.sample(samples, len(samples)):
        leaves, tree = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        inputs = list(filter(torch.is_tensor, leaves))

        def function(*tensors, leaves=leaves, tree=tree):
            given = iter(tensors)
            filled = [next(given) if torch.is_tensor(each) else each for each in leaves]
            first, args, kwargs = pytree.tree_unflatten(filled, tree)
            return list(filter(torch.is_tensor, pytree.tree_leaves(info(first, *args, **kwargs))))

        sizes = [each.numel() for each in inputs] or [2]
        if min(sizes) > 0 and (SAMPLES or max(sizes) > 1):
            yield function, inputs, function(*(each.clone() for each in inputs))


def compare(info, operators, seen):
    """Unless all of its operators have been."""
    rng = Random(info.full_name)
    dtypes = [each for each in TOLERANCES if each in info.supported_dtypes("cpu")]
    if dtypes and not SAMPLES:
        dtypes = rng.choices(dtypes, [4, 2, 1, 1][: len(dtypes)])
    for dtype in dtypes:
        for function, inputs, wanted in islice(calls_of(info, dtype, rng), SAMPLES or 1):
            try:
                planned = Planned(function, *inputs, operators=operators)
            except Planned.Untraceable:
                continue
            is_random = any(torch.Tag.nondeterministic_seeded in x.tags for x in planned.left_ops)
            is_new = SAMPLES or not planned.taken_ops <= seen
            if is_random or not (planned.launches and is_new):
                continue
            seen |= planned.taken_ops
            if info.name == "grid_sampler_2d":  # Eager rounds its coordinates.
                wanted = [each.to(dtype) for each in function(*(x.float() for x in inputs))]
            count = 1 if info.name == "topk" else None  # Which of equal elements win is open.
            torch.testing.assert_close(
                planned(*(each.clone() for each in inputs))[:count],
                wanted[:count],
                rtol=TOLERANCES[dtype],
                atol=TOLERANCES[dtype],
                equal_nan=True,
                msg=lambda text, name=f"{info.full_name} in {dtype}": f"{name}: {text}",
            )


@pytest.mark.parametrize("part", range(PARTS))
def test_operators_give_what_eager_does(part):
    infos = [info for info in op_db if not OTHERS.match(info.name)]
    operators, seen, size = Operators(torch.device("cpu")), set(), -(-len(infos) // PARTS)
    for info in infos[part * size :][:size]:
        compare(info, operators, seen)
    assert len(seen) > size / 3


def test_core_aten_is_taken_unless_it_is_no_loop_nest():
    packets = (getattr(torch.ops.aten, name) for name in dir(torch.ops.aten))
    ops = [getattr(x, n) for x in packets if hasattr(x, "overloads") for n in x.overloads()]
    core = [x for x in ops if torch.Tag.core in x.tags and not x._schema.is_mutable]
    left = [x for x in core if x.__name__ not in TAKEN and x not in decompositions()]
    names = {x.__name__.partition(".")[0] for x in left if "backward" not in x.__name__}
    assert len(core) > 150 and names == set(NO_LOOP_NESTS.split())
