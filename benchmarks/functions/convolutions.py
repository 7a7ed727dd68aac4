"""Convolutions of every kind, as a textbook writes them."""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import te, tirx

ACTIVATIONS: dict[str, Callable] = {
    "none": lambda x: x,
    "relu": lambda x: te.max(x, 0),
    "silu": lambda x: x * te.sigmoid(x),
    "gelu": lambda x: x * (0.5 + 0.5 * te.erf(x * 0.5**0.5)),
    "mish": lambda x: x * te.tanh(te.log(1 + te.exp(x))),
    "elu": lambda x: tirx.Select(x > 0, x, te.exp(x) - 1),
    "tanh": te.tanh,
    "softsign": lambda x: x / (1 + te.abs(x)),
    "softplus": lambda x: te.max(x, 0) + tirx.log1p(te.exp(-te.abs(x))),
    "hardswish": lambda x: x * te.min(te.max(x + 3, 0), 6) * (1 / 6),
    "snake": lambda x: x + te.sin(x) * te.sin(x),
}


def activated(x: te.Tensor, names: list[str]) -> te.Tensor:
    """A stage for each."""
    for name in names:
        x = te.compute(x.shape, _applying(ACTIVATIONS[name], x), name)
    return x


def _applying(function: Callable, x: te.Tensor) -> Callable:
    return lambda *at: function(x[at])


def stored(logical, last: bool) -> tuple:
    """A shape or an index, [batch or filter, channel, *sides], as memory has it."""
    return (logical[0], *logical[2:], logical[1]) if last else tuple(logical)


@dataclass(frozen=True)
class Convolution:
    """With a bias and an activation. `shape` and the weights are as PyTorch has them."""

    shape: tuple[int, ...]
    filters: int
    taps: int = 3
    stride: int = 1
    pad: int = 1
    gap: int = 1
    groups: int = 1
    transposed: bool = False
    last: str = ""
    """Those of x, w and y whose second dimension is innermost in memory instead."""
    dtype: str = "float16"
    activation: str = "relu"

    @property
    def sides(self) -> list[int]:
        """Of the result."""
        shrinks = self.gap * (self.taps - 1) + 1 - 2 * self.pad
        if self.transposed:
            return [(n - 1) * self.stride + shrinks for n in self.shape[2:]]
        return [(n - shrinks) // self.stride + 1 for n in self.shape[2:]]

    def func(self) -> tirx.PrimFunc:
        (batch, channels, *sides), stride = self.shape, self.stride
        x_last, w_last, y_last = (name in self.last for name in "xwy")
        each, taps = (
            (channels // self.groups, self.filters // self.groups),
            [self.taps] * len(sides),
        )
        pair = (channels, each[1]) if self.transposed else (self.filters, each[0])
        x = te.placeholder(stored(self.shape, x_last), self.dtype, "X")
        w = te.placeholder(stored((*pair, *taps), w_last), self.dtype, "W")
        bias = te.placeholder((self.filters,), "float32", "Bias")
        c, *window = (te.reduce_axis((0, n), "k") for n in (each[0], *taps))

        def total(n, *others):
            f, at = (others[-1], others[:-1]) if y_last else (others[0], others[1:])
            channel, own = (f // each[1] * each[0] + c, f % each[1]) if self.groups > 1 else (c, f)
            offsets = zip(at, (t * self.gap - self.pad for t in window), strict=True)
            if self.transposed:
                spread = [i - offset for i, offset in offsets]
                places, tests = [i // stride for i in spread], [i % stride == 0 for i in spread]
            else:
                places, tests = [i * stride + offset for i, offset in offsets], []
            tests += [test for i, n in zip(places, sides, strict=True) for test in (i >= 0, i < n)]
            pixel = x[stored((n, channel, *places), x_last)]
            pixel = tirx.if_then_else(tirx.all(*tests), pixel, tirx.const(0, self.dtype))
            weight = w[stored((*((channel, own) if self.transposed else (f, c)), *window), w_last)]
            return te.sum(pixel.astype("float32") * weight.astype("float32"), axis=[c, *window])

        def result(*at):
            value = sums[at] + bias[at[-1 if y_last else 1]]
            return ACTIVATIONS[self.activation](value).astype(self.dtype)

        sums = te.compute(stored((batch, self.filters, *self.sides), y_last), total, "Sum")
        return te.create_prim_func([x, w, bias, te.compute(sums.shape, result, "Y")])
