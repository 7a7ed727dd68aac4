"""Schedule rules. Each makes one transformation, or declines and says why."""

from autosched import plugins
from autosched.rules.binding import ThreadBinding
from autosched.rules.cache import CacheRead, CacheWrite
from autosched.rules.chaining import Chaining
from autosched.rules.chunking import Chunking
from autosched.rules.draft import Draft, Loop
from autosched.rules.fetch import CooperativeFetch
from autosched.rules.inline import Inline
from autosched.rules.launching import DependentLaunch
from autosched.rules.loops import Parallel, Unroll, Vectorize
from autosched.rules.protocol import Declined, GraphRule, Rule
from autosched.rules.roles import RingPipeline, WarpSpecialisation
from autosched.rules.scanning import Scanning
from autosched.rules.scattering import Scatter
from autosched.rules.selecting import Select
from autosched.rules.sharing import ShareLoops
from autosched.rules.side_kernels import SideKernels
from autosched.rules.sweeping import Sweeping
from autosched.rules.tiling import MultiLevelTiling

__all__ = [
    "CacheRead",
    "CacheWrite",
    "Chaining",
    "Chunking",
    "CooperativeFetch",
    "Declined",
    "DependentLaunch",
    "Draft",
    "GraphRule",
    "Inline",
    "Loop",
    "MultiLevelTiling",
    "Parallel",
    "RingPipeline",
    "Rule",
    "Scanning",
    "Scatter",
    "Select",
    "ShareLoops",
    "SideKernels",
    "Sweeping",
    "ThreadBinding",
    "Unroll",
    "Vectorize",
    "WarpSpecialisation",
    "default_rules",
]

DECISIONS = frozenset({
    "across", "band", "cluster", "copy_a", "copy_b", "fused", "group_columns", "group_rows",
    "interleave", "intrinsic", "lanes", "late_a", "late_b", "outputs", "pack_a", "pack_b",
    "parallel_loops", "passes", "patch_0", "patch_1", "patch_2", "persistent", "ping_pong",
    "prefetch", "producers", "repeat_columns", "repeat_rows", "resident", "split_k", "stages",
    "steps", "store", "store_slots", "swap", "teams_down", "threads", "tma", "transposed_a",
    "transposed_b", "turn_in_shared", "unroll", "vector_a", "vector_b", "width",
    "batch", "items", "method", "parts", "private", "run", "team", "turns", "ways",
    "keys", "on_demand", "overlap", "quick_math", "fusion", "late_store", "cache_a", "cache_b",
    "look_back", "chunk", "cross", "rounds", "dependent_launch", "share_keys",
    "copy_positions", "vector_positions", "copy_scale_a", "vector_scale_a", "copy_scale_b",
    "vector_scale_b", "ascending", "cluster_k", "taps_inside", "evict_first",
})  # fmt: skip
"""The names of the shipped rules' decisions, which can be pinned on any target."""


def default_rules() -> list[Rule | GraphRule]:
    """Installed plug-ins' rules, then the shipped ones, in the order in which they apply."""
    return [
        *plugins.installed("autosched.rules", _admit),
        Inline(),
        Scatter(),
        Select(),
        Chaining(),
        MultiLevelTiling(),
        Sweeping(),
        Scanning(),
        Chunking(),
        ShareLoops(),
        CacheRead(),
        WarpSpecialisation(),
        CooperativeFetch(),
        Vectorize(),
        Parallel(),
        ThreadBinding(),
        CacheWrite(),
        RingPipeline(),
        Unroll(),
        SideKernels(),
        DependentLaunch(),
    ]


def _admit(candidate: object, _: object) -> None:
    if isinstance(candidate, type) or not isinstance(candidate, Rule | GraphRule):
        raise TypeError(f"{candidate!r} is not a rule: an object with apply(draft)")
