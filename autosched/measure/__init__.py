"""Building, checking and timing candidates, in processes that can be killed."""

from autosched.measure.measurer import Cancelled, Measurer, Outcome
from autosched.measure.pool import Pool

__all__ = ["Cancelled", "Measurer", "Outcome", "Pool"]
