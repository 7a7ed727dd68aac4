"""Schedule rules. Each makes one transformation, or declines and says why."""

from autosched.rules.binding import ThreadBinding
from autosched.rules.cache import CacheRead, CacheWrite
from autosched.rules.draft import Draft, Loop
from autosched.rules.fetch import CooperativeFetch
from autosched.rules.inline import Inline
from autosched.rules.loops import Parallel, Unroll, Vectorize
from autosched.rules.protocol import Declined, GraphRule, Rule
from autosched.rules.tiling import MultiLevelTiling

__all__ = [
    "CacheRead",
    "CacheWrite",
    "CooperativeFetch",
    "Declined",
    "Draft",
    "GraphRule",
    "Inline",
    "Loop",
    "MultiLevelTiling",
    "Parallel",
    "Rule",
    "ThreadBinding",
    "Unroll",
    "Vectorize",
    "default_rules",
]


def default_rules() -> list[Rule | GraphRule]:
    """The shipped rules, in the order in which they apply."""
    return [
        Inline(),
        MultiLevelTiling(),
        CacheRead(),
        CooperativeFetch(),
        Vectorize(),
        Parallel(),
        ThreadBinding(),
        CacheWrite(),
        Unroll(),
    ]
