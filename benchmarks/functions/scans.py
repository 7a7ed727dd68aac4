"""Seeded random scans: any operator, spelling, direction and axis, with work before and after."""

from functools import partial
from math import prod
from random import Random

from tvm import te, tirx, topi

from autosched.tir import ir

SIZES = (1, 2, 3, 4, 7, 8, 12, 16, 31, 32, 40, 64, 67, 128, 130, 257, 512, 1000, 4099, 20_000)
_TYPES = ("float32",) * 4 + ("float16", "bfloat16", "float64", "int32", "int8", "int64", "uint8")


def generate_scan(seed: int, elements: int) -> tirx.PrimFunc:
    """No tensor has more than so many elements."""
    return _Writer(Random(seed), elements).program()


class _Writer:
    def __init__(self, rng: Random, elements: int) -> None:
        self.rng, self.inputs, self.dtype, shape = rng, [], rng.choice(_TYPES), []
        self.is_float = "float" in self.dtype
        wide = {"float16": "float32", "bfloat16": "float32", "int8": "int32"}
        self.state = wide.get(self.dtype, self.dtype) if rng.random() < 0.8 else self.dtype
        for n in range(rng.randint(1, 3)):
            fitting = [x for x in SIZES if x <= elements // prod(shape) and (n or x > 2)]
            shape.append(rng.choice(fitting[-12:]))
        self.axis = rng.randrange(len(shape))
        self.shape = [*shape[1 : self.axis + 1], shape[0], *shape[self.axis + 1 :]]

    def program(self) -> tirx.PrimFunc:
        rng, x = self.rng, self.input()
        for stage in rng.sample([self.scaled, self.flipped], rng.randint(0, 2)):
            x = stage(x)
        results = rng.choice([self.by_topi, self.by_loops, self.by_loops])(x)
        for stage in rng.sample([self.scaled, self.flipped, self.turned], rng.randint(0, 2)):
            results = [stage(results[0]), *results[rng.random() < 0.8 :]]
        return te.create_prim_func([*self.inputs, *results])

    def input(self, shape=None, dtype=None):
        name = f"In{len(self.inputs)}"
        self.inputs.append(te.placeholder(shape or self.shape, dtype or self.dtype, name))
        return self.inputs[-1]

    def scaled(self, x):
        scale = self.input([x.shape[n := self.rng.randrange(x.ndim)]])
        return te.compute(
            x.shape,
            lambda *at: (x[at].astype(self.state) * scale[at[n]].astype(self.state)).astype(
                self.dtype
            ),
        )

    def flipped(self, x):
        return topi.flip(x, self.axis)

    def turned(self, x):
        return topi.transpose(x)

    def by_topi(self, x):
        scan, axis = self.rng.choice([topi.cumsum, topi.cumsum, topi.cumprod]), self.axis
        return [scan(x, axis, self.state, exclusive=self.rng.random() < 0.3)]

    def update(self):
        """Of the state, an element and that of a second input."""
        half = tirx.const(0.5 if self.is_float else 3, self.state)
        updates = [
            lambda h, x, g: h + x,
            lambda h, x, g: x * g + h - half,
            lambda h, x, g: g * h + x,
            lambda h, x, g: (h - x) * half,
            lambda h, x, g: h * x,
            lambda h, x, g: tirx.max(x, h),
            lambda h, x, g: tirx.min(h + g, x),
            lambda h, x, g: tirx.Select(g > half, x, h + x),
            lambda h, x, g: tirx.if_then_else(g < half, tirx.max(h, x), x),
            lambda h, x, g: tirx.if_then_else(g > half, h * half + x, h),
        ]
        if self.is_float:
            updates += [
                lambda h, x, g: h + tirx.sigmoid(g) * (x - h),
                lambda h, x, g: tirx.tanh(h) + x,
            ]
        else:
            updates += [lambda h, x, g: h ^ x, lambda h, x, g: (h | x) & g]
        return self.rng.choice(updates)

    def by_loops(self, x):
        rng, outer = self.rng, [n for m, n in enumerate(self.shape) if m != self.axis] or [1]
        spelling = rng.choice(["scalar", "scalar", "first apart", "steps outermost"])
        given = [x, self.input(), *([self.input(outer)] if rng.random() < 0.3 else [])]
        results = [(self.shape, self.dtype if spelling == "scalar" else self.state)]
        results += [(outer, self.state)] * (spelling == "scalar" and rng.random() < 0.4)
        shapes, kinds = map(list, zip(*results, strict=True))
        made = te.extern(shapes, given, partial(self.loops, spelling), dtype=kinds, name="Scan")
        return made if isinstance(made, list) else [made]

    def loops(self, spelling, given, results):
        """The state is a local scalar, or else the element that the step before has stored."""
        axis, state, update, y = self.axis, self.state, self.update(), results[0]
        is_backward, is_exclusive = (self.rng.random() < 0.3 for _ in range(2))
        steps, t, put = self.shape[axis], tirx.Var("t", "int32"), tirx.BufferStore
        around = [(tirx.Var("r", "int32"), 0, n) for m, n in enumerate(self.shape) if m != axis]
        rows = [var for var, _, _ in around]
        start = given[2][tuple(rows) or 0].astype(state) if given[2:] else tirx.const(1, state)

        def at(step):
            return (*rows[:axis], steps - 1 - step if is_backward else step, *rows[axis:])

        def stepped(h):
            return update(h, *(each[at(t)].astype(state) for each in given[:2]))

        if spelling == "first apart":
            rest = _over([(t, 1, steps)], put(y, stepped(y[at(t - 1)]), at(t)))
            return _over(around, tirx.SeqStmt([put(y, start, at(0)), rest]))
        if spelling == "steps outermost":
            sides = (put(y, stepped(h), at(t)) for h in (y[at(t - 1)], start))
            return _over([(t, 0, steps), *around], tirx.IfThenElse(t > 0, *sides))
        h = ir.new_buffer("h", [1], state, "local")
        step = [put(h, stepped(h[0]), [0]), put(y, h[0].astype(self.dtype), at(t))]
        each = _over([(t, 0, steps)], tirx.SeqStmt(step[:: -1 if is_exclusive else 1]))
        ends = [put(last, h[0], rows or [0]) for last in results[1:]]
        return _over(around, tirx.SeqStmt([tirx.AllocBuffer(h), put(h, start, [0]), each, *ends]))


def _over(loops, body):
    for var, first, end in reversed(loops):
        body = tirx.For(var, first, end - first, tirx.ForKind.SERIAL, body)
    return body
