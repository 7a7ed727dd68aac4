"""Matching a product's encoded factors with the instructions that decode them."""

from collections.abc import Sequence
from fractions import Fraction

from autosched.analysis import Contraction, Factor, Stage
from autosched.analysis.encodings import encoded_contraction, find_encoded
from autosched.intrinsics import Intrinsic
from autosched.intrinsics.records import Input
from autosched.tir import dtypes


def block_of(intrinsic: Intrinsic) -> int:
    """The terms that share a scale; 0 if it has no scales."""
    return intrinsic.scales.block if intrinsic.scales else 0


def decodable(stage: Stage, intrinsics: Sequence[Intrinsic]) -> Contraction | None:
    """The stage as an encoded product that one of these takes, one way round or the other."""
    decoding = [each for each in intrinsics if each.is_encoded]
    for block in sorted(set(map(block_of, decoding)), reverse=True):
        found = read_encoded(stage, block)
        if not isinstance(found, str):
            ways = found, found.flipped()
            if any(encoding_mismatch(way, x) is None for way in ways for x in decoding):
                return found
    return None


def read_encoded(stage: Stage, block: int) -> Contraction | str:
    found = find_encoded(stage, block)
    return found if isinstance(found, str) else encoded_contraction(stage, found)


def encoding_mismatch(contraction: Contraction, intrinsic: Intrinsic) -> str | None:
    """Why it cannot decode the product, with its sides as they are, if it cannot."""

    def takes(given: Input, array: Factor) -> bool:
        if given.is_coded != (array.span > 1):
            return False
        wanted = given.operand.dtype
        fits = wanted == array.format if given.is_coded else dtypes.holds(wanted, array.format)
        span = Fraction(intrinsic.shape[2] * given.in_word(array.dtype), given.depth)
        return fits and span == array.span

    arrays = contraction.arrays
    if len(arrays) != len(intrinsic.inputs) or not all(map(takes, intrinsic.inputs, arrays)):
        return f"takes {intrinsic.encoding}"
    return intrinsic.sums_mismatch(contraction.dtype)
