"""The intrinsics that ship with the package."""

from collections.abc import Iterable

from autosched.errors import ArgumentError
from autosched.intrinsics import (
    arm_dot,
    arm_i8mm,
    cpu_vector,
    nvidia_fma,
    nvidia_mma,
    nvidia_wgmma,
    nvidia_wmma,
    x86_amx,
    x86_avx2,
    x86_vnni,
)
from autosched.intrinsics.records import Intrinsic

SHIPPED = {
    intrinsic.name: intrinsic
    for family in (
        nvidia_wgmma,
        nvidia_mma,
        nvidia_wmma,
        nvidia_fma,
        x86_amx,
        x86_vnni,
        x86_avx2,
        arm_i8mm,
        arm_dot,
        cpu_vector,
    )
    for intrinsic in family.INTRINSICS
}

IntrinsicsLike = Iterable[Intrinsic | str] | None


def select(wanted: IntrinsicsLike) -> tuple[Intrinsic, ...]:
    """Records as they are; a name stands for a shipped intrinsic or for a whole family."""
    if wanted is None:
        return tuple(SHIPPED.values())
    chosen: dict[str, Intrinsic] = {}
    for each in [wanted] if isinstance(wanted, str | Intrinsic) else wanted:
        if isinstance(each, Intrinsic):
            chosen[each.name] = each
            continue
        named = {name: one for name, one in SHIPPED.items() if f"{name}.".startswith(f"{each}.")}
        if not named:
            raise ArgumentError(f"Unknown intrinsic {each!r}. There are: {', '.join(SHIPPED)}.")
        chosen |= named
    return tuple(chosen.values())


def by_name(extra: Iterable[Intrinsic]) -> dict[str, Intrinsic]:
    """Everything that a schedule may name."""
    return SHIPPED | {intrinsic.name: intrinsic for intrinsic in extra}


def permitted(intrinsics: Iterable[Intrinsic], tf32: bool) -> tuple[Intrinsic, ...]:
    return tuple(each for each in intrinsics if tf32 or not each.approximate)
