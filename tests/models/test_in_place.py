"""Inputs are read where they lie, and changed where they lie."""

import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional as F  # noqa: E402

from autosched.analysis import Program  # noqa: E402
from autosched.tir import ir  # noqa: E402
from tests.models.planning import Planned  # noqa: E402


def assert_as_eager(function, *inputs):
    """Results and inputs alike, over two calls."""
    planned = Planned(function, *inputs)
    mine, theirs = ([each.clone() for each in inputs] for _ in range(2))
    for _ in range(2):
        torch.testing.assert_close((planned(*mine), mine), (function(*theirs), theirs))
    return planned


def stores_in(planned, shape):
    """How many stores the kernels make to arrays as large as that."""
    total = 0
    for nest in (x for launch in planned.launches for x in Program(launch.func).nests):
        (store, *_), loops = ir.find(nest, ir.tirx.BufferStore), ir.find(nest, ir.tirx.For)
        if torch.Size(ir.shape_of(store.buffer)).numel() == shape.numel():
            total += torch.Size(int(loop.extent) for loop in loops).numel()
    return total


def by_index_copy(cache, new, at):
    cache.index_copy_(2, at, new)


def by_index(cache, new, at):
    cache[:, :, at - 37] = new


def by_slices(cache, new, at):
    cache[:2, :, 5:9:2] = new


def by_selects(cache, new, at):
    cache[:, :, 5], cache[:, :, -1] = new.unbind(2)


def by_a_view(cache, new, at):
    cache.transpose(1, 2)[:, at] = new.transpose(1, 2)


def by_scatter(cache, new, at):
    cache.scatter_(2, at.view(1, 1, 2, 1).expand_as(new), new)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)])
@pytest.mark.parametrize(
    "update", [by_index_copy, by_index, by_slices, by_selects, by_a_view, by_scatter]
)
def test_a_cache_takes_only_its_new_rows(update, order):
    def step(cache, x, at):
        update(cache, x.tanh() * 2, at)
        return F.scaled_dot_product_attention(x, cache, cache)

    cache = torch.randn([(2, 3, 37, 8)[n] for n in order]).permute(order)
    planned = assert_as_eager(step, cache, x := torch.randn(2, 3, 2, 8), torch.tensor([9, 4]))
    assert not planned.left and stores_in(planned, cache.shape) == x.numel()


def scaled(x, y):
    x.mul_(y).sigmoid_()


def centred(x, y):
    return x.sub_(x.mean(1, keepdim=True)) * y


@pytest.mark.parametrize("function", [scaled, centred])
def test_a_whole_input_is_written_over(function):
    planned = assert_as_eager(function, *torch.randn(2, 6, 6))
    assert all(call.plan.in_place for call in planned.calls)


def read_across(x, y):
    x.add_(x.t().clone())


def shifted(x, y):
    x[1:] = x[:-1].clone()


def swapped(x, y):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)


def old_value_needed_later(x, y):
    old = x.clone()
    x[2] = y[0]
    return old @ x.exp()


def old_value_needed_by_pytorch(x, y):
    old = x.clone()
    x.mul_(y)
    return x.lgamma() + old


def through_a_view(x, y):
    x.view(-1)[3:9].add_(y[0])
    x.t()[1].mul_(2)
    return x


@pytest.mark.parametrize(
    "function",
    [
        read_across,
        shifted,
        swapped,
        old_value_needed_later,
        old_value_needed_by_pytorch,
        through_a_view,
    ],
)
def test_no_element_is_replaced_while_it_is_needed(function):
    assert_as_eager(function, *torch.rand(2, 6, 6))


def test_an_input_that_is_not_aligned_still_changes():
    memory, y = torch.randn(37), torch.randn(6, 6)
    scaled((wanted := memory.clone())[1:].view(6, 6), y)
    Planned(scaled, y.clone(), y)(memory[1:].view(6, 6), y)
    torch.testing.assert_close(memory, wanted)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, :8],
        lambda x: x[1:, 3::2],
        lambda x: x.t()[2:7],
        lambda x: x[0].expand(5, -1),
        lambda x: x[:, 1].unsqueeze(1).expand(-1, 4),
        lambda x: x.view(-1).unfold(0, 8, 3),
    ],
    ids=["rows", "steps", "transposed", "broadcast", "both", "overlapping"],
)
def test_a_strided_input_is_read_where_it_lies(view):
    def function(x):
        return x.softmax(-1), x @ x.t()

    planned = Planned(function, x := view(torch.randn(12, 16)))
    planned(x)
    with torch.profiler.profile() as profile:
        results = planned(x)
    torch.testing.assert_close(results, function(x))
    assert not {"aten::copy_", "aten::clone"} & {each.name for each in profile.events()}
    products = [node for launch in planned.launches for node in launch.nodes if node.is_product]
    assert all(source.origin is not None for source in products[0].sources.values())
    elsewhere = view(torch.randn(12 * 16 + 3)[3:].view(12, 16))
    torch.testing.assert_close(planned(elsewhere), function(elsewhere))


@pytest.mark.parametrize("bad", [-7, 6, 2**32])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, at: F.embedding(at, x),
        lambda x, at: x[:, at],
        lambda x, at: x.gather(0, at[None]),
        lambda x, at: x.index_copy_(0, at, x[:2] * 2),
        lambda x, at: F.cross_entropy(x[:2], at),
        lambda x, at: x[(x[:2] @ x).argmax(1) * 0 + at],
    ],
    ids=["embedding", "index", "gather", "index_copy", "cross_entropy", "computed"],
)
def test_a_bad_index_is_an_error_and_changes_nothing(function, bad):
    x, good = torch.randn(6, 6), torch.tensor([5, 0])
    planned, before = assert_as_eager(function, x, good), x.clone()
    with pytest.raises(IndexError, match="out of range for a dimension of size 6"):
        planned(x, torch.tensor([1, bad]))
    assert torch.equal(x, before) and not planned.left


def test_an_integer_division_cannot_stop_the_process():
    a, b = torch.tensor([7, -7, 5, -(2**63) + 1]), torch.tensor([-2, 2, -1, -1])
    planned = assert_as_eager(lambda a, b: (a // b, a % b, a.fmod(b)), a, b)
    assert planned(a - torch.tensor([0, 0, 0, 1]), b)[1][3] == 0
    with pytest.raises(RuntimeError, match="divided by zero"):
        planned(a, b + 1)
