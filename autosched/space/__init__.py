"""The search space: traces of decisions, how they are sampled and mutated, and their limits."""

from autosched.space.mutators import crossover, mutate
from autosched.space.space import Space
from autosched.space.trace import Decisions, Trace

__all__ = ["Decisions", "Space", "Trace", "crossover", "mutate"]
