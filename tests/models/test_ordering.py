"""Scans, sorts and scatters that collide, from PyTorch and from Relax."""

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax import op

import autosched

torch = pytest.importorskip("torch")

from tests.models.planning import Planned  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The log")]

FUNCTIONS = {
    "reversed": lambda x, at: x.flip(1).cumsum(1).flip(1),
    "down columns": lambda x, at: x.sigmoid().mul(2).cumprod(0).t() + 1,
    "counts": lambda x, at: (x > 0).flatten().cumsum(0).view(5, -1),
    "router": lambda x, at: (lambda top: (top.values.softmax(-1), top.indices))(x.topk(4)),
    "least": lambda x, at: (x.t() * 2).topk(3, 0, largest=False).values,
    "ties": lambda x, at: (x.round().sort(stable=True, descending=True), x.argsort(0)),
    "small": lambda x, at: (x.bfloat16().topk(3).values, at.byte().sort(stable=True)),
    "gradient": lambda x, at: x.new_zeros(7, 40).index_add(0, at, x, alpha=0.5),
    "in place": lambda x, at: x.index_add_(0, at, x.cos()),
    "histogram": lambda x, at: at.new_zeros(9).scatter_add(0, at, torch.ones_like(at)),
    "maxima": lambda x, at: x[:7].scatter_reduce(0, at[:, None].expand(-1, 40), x + 1, "amax"),
    "last wins": lambda x, at: x.index_put((at[:, None], at[:3]), x.new_ones(())),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_pytorchs_are_taken(name):
    torch.manual_seed(0)
    function, x, at = FUNCTIONS[name], torch.randn(300, 40), torch.randint(7, (300,))
    planned = Planned(function, x, at)
    torch.testing.assert_close(planned(x.clone(), at), function(x, at), rtol=1e-4, atol=1e-4)
    assert not planned.left


def test_those_of_relax_leave_nothing_to_tvm(log):
    given = np.random.default_rng(0).standard_normal((4, 6), "float32")
    places = np.array([[0, -1, 0, 2, 2, 1]] * 3)
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType((4, 6), "float32"))
    with builder.function("main", [x]):
        calls = [
            *(op.cumsum(x, 1, exclusive=True), op.cumprod(x), op.sort(x, 0, descending=True)),
            *(op.argsort(x), op.topk(x, 2, ret_type="indices", largest=False)),
            op.scatter_elements(
                x, relax.const(places), op.strided_slice(x, [0], [1], [4]), 0, "add"
            ),
        ]
        builder.emit_func_output(list(map(builder.emit, calls)))
    apply_log = autosched.relax.ApplyLog("cpu", log)
    machine = relax.VirtualMachine(tvm.compile(apply_log(builder.get()), "llvm"), tvm.cpu())
    np.add.at(added := given.copy(), (places, np.arange(6)), given[1:])
    wanted = [given.cumsum(1) - given, given.cumprod(), np.sort(given, 0)[::-1], given.argsort()]
    wanted += [given.argsort()[:, :2], added]
    for result, array in zip(machine["main"](tvm.runtime.tensor(given)), wanted, strict=True):
        np.testing.assert_allclose(result.numpy(), array, rtol=1e-5, atol=1e-6)
    assert not apply_log.left
