"""Building, checking and timing candidates, in processes that can be killed."""

from autosched.measure.fleet import Fleet, WorkersLost, local_pool
from autosched.measure.fleet_measurer import FleetMeasurer
from autosched.measure.measurer import Cancelled, Measurer, Outcome
from autosched.measure.pool import Pool

AnyMeasurer = Measurer | FleetMeasurer

__all__ = [
    "AnyMeasurer",
    "Cancelled",
    "Fleet",
    "FleetMeasurer",
    "Measurer",
    "Outcome",
    "Pool",
    "WorkersLost",
    "local_pool",
]
