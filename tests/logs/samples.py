"""Random logs in which every rule of ranking has a say."""

from itertools import product
from random import Random

from autosched.logs import Device, Dispatch, Record, Trial, Workload
from autosched.tir.relaxations import Relaxations

H100 = Device("cuda", "sm_90", "NVIDIA H100", 132)
DEVICES = [
    H100,
    H100._replace(cores=114),
    H100._replace(name="NVIDIA H200"),
    H100._replace(name="MetaSchedule on sm_90"),
    Device("cpu", "znver3", "EPYC", 8),
]
KEYS = ["a1", "b2"]
SIZES = [None, {"m": 8}, {"m": 64}]
QUERIES = list(product(KEYS, DEVICES, Relaxations.combinations()))


def random_entries(seed, count=120):
    rng = Random(seed)
    devices, entries = rng.sample(DEVICES, 3), [Workload(key, f"{key}()", None) for key in KEYS]
    for _ in range(count):
        origin = rng.choice(KEYS), rng.choice(devices), rng.choice("pqrs")
        schedule, approximate = rng.randrange(12), rng.random() < 0.3
        nondeterministic = rng.random() < 0.3
        steps = [["unroll", schedule]]
        if rng.random() < 0.08:
            variants = [{"at": {"m": rng.randrange(999)}, "steps": steps}]
            table = [[{"m": [1, 64]}, 0]]
            entries.append(
                Dispatch(*origin, {"m": [1, 64]}, variants, table, approximate, nondeterministic)
            )
            continue
        status = rng.choices(["ok", "wrong_result", "crash"], [8, 1, 1])[0]
        trial = Trial(
            status,
            rng.randrange(1, 20) * 1e-6 if status == "ok" else None,
            {"0.x": schedule},
            steps,
            None if status == "ok" else 'its "sizes" and "version" are "approximate":true',
            round(rng.random(), 4),
            approximate,
            sizes=rng.choice(SIZES),
            predicted=rng.choice([None, 1e-5]),
            nondeterministic=nondeterministic,
        )
        supersedes = tuple(sorted({origin[2], *rng.sample("pqrs", rng.randrange(3))}))
        entries.append(Record(*origin, trial, {}, supersedes if rng.random() < 0.3 else ()))
    return entries
