"""What the cost model sees of a candidate. None of it needs the candidate to be built."""

from autosched.cost_model.roofline import roofline
from autosched.hardware import Hardware
from autosched.space import Trace

CYCLES = "cycles"


def features(trace: Trace, hardware: Hardware) -> dict[str, float]:
    found = {CYCLES: 1.0}
    for name, value in trace.decisions.items():
        found |= {f"{name}={value}": 1.0} if isinstance(value, str) else {name: float(value)}
    for stage, usage in trace.usages.items():
        bounds = roofline(usage, hardware)
        tallies = {name: value for name, value in vars(usage).items() if name != "notes"}
        measures = tallies | usage.notes | bounds._asdict()
        found |= {f"{stage}:{name}": float(value) for name, value in measures.items()}
        found[CYCLES] += bounds.cycles
    return found
