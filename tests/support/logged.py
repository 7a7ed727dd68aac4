"""The logs that the benchmarks left, by device and workload."""

from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[2]
LOGGED = defaultdict(dict)
for path in sorted((ROOT / "tuning_logs").glob("*-*.jsonl")):
    device, _, workload = path.stem.partition("-")
    LOGGED[device][workload] = path
