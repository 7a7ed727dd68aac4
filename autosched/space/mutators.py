"""Ways to get new decisions from good ones."""

from random import Random

from autosched.space.trace import Decisions, Trace


def mutate(trace: Trace, rng: Random) -> Decisions:
    """Change one decision, sometimes two or three, most often to a neighbouring option."""
    wishes = dict(trace.decisions)
    free = [name for name, options in trace.options.items() if len(options) > 1]
    for name in rng.sample(free, min(len(free), rng.choice((1, 1, 2, 2, 3)))):
        options = trace.options[name]
        at = options.index(wishes[name])
        others = [n for n in range(len(options)) if n != at]
        if rng.random() < 0.6:
            others = [n for n in others if abs(n - at) == 1]
        wishes[name] = options[rng.choice(others)]
    return wishes


def crossover(first: Trace, second: Trace, rng: Random) -> Decisions:
    """The early decisions of one parent, which shape the tiles, with the late ones of another."""
    kept = list(first.decisions.items())[: rng.randint(0, len(first.decisions))]
    return second.decisions | dict(kept)
