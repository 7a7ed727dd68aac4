"""Whether a kernel's functions are the quick ones."""

from collections.abc import Iterable

from autosched.analysis import Stage
from autosched.analysis.costs import count_calls
from autosched.intrinsics.records import quick_math_on
from autosched.rules.draft import Draft
from autosched.steps import marks


def choose_quick_math(draft: Draft, stages: Iterable[Stage], block: str) -> bool:
    """They are wherever the function rounds all that comes of these stages to 16 bits or fewer.
    That is never slower, so only a pin turns it off."""
    context, members = draft.context, tuple(stages)

    def would_gain() -> bool:
        values = [store.value for stage in members for store in stage.stores]
        return (
            quick_math_on(draft.hardware, context.intrinsics) is not None
            and count_calls(values, quick=True) < count_calls(values, quick=False)
            and context.program.ends_in_small_floats(members)
        )

    is_quick = context.remembered(("quick", members), would_gain) and draft.unless_pinned(
        "quick_math"
    )
    if is_quick:
        draft.annotate(block, {marks.QUICK: 1})
    return is_quick
