from itertools import islice
from random import Random

from autosched.analysis import accept
from autosched.hardware import describe
from autosched.intrinsics.catalog import permitted, select
from autosched.search.setup import make_space
from autosched.steps import apply_steps


def space_of(func, target):
    return make_space(accept(func), describe(target), None, select(None))


def pinned(func, target, **decisions):
    """A schedule of a function's one tiled stage with these decisions, and any others."""
    space, rng = space_of(func, target), Random(0)
    stage = next(iter(space.sample(rng).decisions)).partition(".")[0]
    wishes = {f"{stage}.{name}": value for name, value in decisions.items()}
    for _ in range(200):
        trace = space.generate(wishes, rng)
        if trace is not None and wishes.items() <= trace.decisions.items():
            return apply_steps(space.func, trace.steps)
    raise AssertionError(f"the space has no schedule with {decisions}")


def fused_traces(func, target, count, seed=0, **pins):
    """Sampled ones with as few kernels as any, from each fused form in turn."""
    exact = permitted(select(None), tf32=False)
    space, rng = make_space(accept(func), describe(target), None, exact, pins), Random(seed)
    name, forms = next(iter(space.parts())), list(space.forms()[0])
    for n in range(count):
        wishes = {f"{name}.fusion": (forms[1:] or forms)[n % max(1, len(forms) - 1)]}
        traces = (space.generate(wishes, rng) for _ in range(2000))
        yield min(islice(filter(None, traces), 8), key=lambda each: len(each.usages))


def fused_schedules(func, target, count, **pins):
    traces = fused_traces(func, target, count, **pins)
    return [apply_steps(accept(func), each.steps) for each in traces]
