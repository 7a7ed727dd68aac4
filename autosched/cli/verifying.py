"""Whether what `build` would take from a log still replays, compiles and is right."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

from tvm import tirx

from autosched.analysis import accept
from autosched.building.from_record import static_binary, variant_binary
from autosched.errors import AutoschedError, LogError, TargetError, WorkloadError
from autosched.hardware import Hardware, describe_local
from autosched.intrinsics.catalog import by_name
from autosched.logs import Device, Log, Workload, best_first
from autosched.logs.encoding import key_of
from autosched.logs.ranking import bearing_on, dispatch_for, sizes_among
from autosched.logs.rebuilding import function_at, hardware_for, named
from autosched.logs.records import OK
from autosched.lowering.host.entry import parameters_of
from autosched.measure import LocalMeasurer
from autosched.measure.room import check_room
from autosched.measure.services import Job
from autosched.steps import Step, fingerprint
from autosched.tir.relaxations import Relaxations

CORRECT, COMPILED, SKIPPED, FAULT = "correct", "compiled", "skipped", "FAULT"


class Winner(NamedTuple):
    device: Device
    sizes: dict[str, int]
    steps: list[Step]
    needs: Relaxations


class Verdict(NamedTuple):
    outcome: str
    reason: str = ""


def winners_in(contents: Log) -> list[Winner]:
    """Of one workload: for each device and set of relaxations, and at each of its sizes."""
    found: dict[Any, Winner] = {}
    for device in contents.devices:
        for allowed in Relaxations.combinations():
            for each in _winners(contents, device, allowed):
                found.setdefault((device, str(each.sizes), fingerprint(each.steps)), each)
    return list(found.values())


def judge(workload: Workload | None, winner: Winner, run: bool) -> Verdict:
    if workload is None:
        return Verdict(FAULT, "The log has no sound line that describes its function.")
    try:
        func = function_at(workload, winner.sizes)
    except LogError as error:
        # A function that calls out is sound, but only its owner can supply it.
        return Verdict(SKIPPED if key_of(workload.program) == workload.key else FAULT, str(error))
    except AutoschedError as error:
        return Verdict(FAULT, str(error))
    try:
        hardware = hardware_for(winner.device)
        static_binary(func, winner.steps, hardware, ())
        if winner.sizes:
            general, at = accept(workload.function(), symbolic=True), named(workload, winner.sizes)
            variant_binary(general, (at, winner.steps), hardware, ())
    except TargetError as error:
        return Verdict(SKIPPED, str(error))
    except AutoschedError as error:
        return Verdict(FAULT, str(error))
    if not run:
        return Verdict(COMPILED)
    try:
        here = describe_local(hardware.target)
    except TargetError:
        return Verdict(COMPILED, "No such device is here to run it.")
    try:
        return _checked(func, winner, here)
    except WorkloadError as error:
        return Verdict(COMPILED, str(error))
    except AutoschedError as error:
        return Verdict(FAULT, str(error))


def _winners(contents: Log, device: Device, allowed: Relaxations) -> Iterator[Winner]:
    records = bearing_on(contents.records, device)
    usable = [each for each in records if allowed.covers(each.trial.needs)]
    for sizes in sizes_among(usable):
        for best in best_first(usable, sizes)[:1]:
            yield Winner(device, sizes, best.trial.steps, best.trial.needs)
    dispatches = [each for each in contents.dispatches if each.device == device]
    if dispatch := dispatch_for(dispatches, records, device, allowed):
        for variant in dispatch.variants:
            yield Winner(device, variant["at"], variant["steps"], dispatch.needs)


def _checked(func: tirx.PrimFunc, winner: Winner, hardware: Hardware) -> Verdict:
    """In a worker process, as a search checks its trials."""
    check_room(func, parameters_of(func), hardware)
    job = Job(func, hardware, by_name(()), seed=0, allowed=winner.needs)
    with closing(LocalMeasurer(job, builders=1)) as measurer:
        outcome = measurer.submit(winner.steps, lambda _: None).result()
    if outcome.status == OK:
        return Verdict(CORRECT)
    return Verdict(FAULT, f"{outcome.status}: {outcome.error}")
