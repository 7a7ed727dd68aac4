"""Connecting to a Ray cluster, and making a device pool of its nodes."""

import logging
import os
import socket
import time
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from autosched.errors import ArgumentError, AutoschedError, AutoschedWarning, TargetError, summary
from autosched.hardware import TargetLike
from autosched.measure.distributed.actors import ActorLink, host_class, pack, unpack
from autosched.measure.distributed.device_pool import DevicePool
from autosched.measure.distributed.offers import Offer, Wish, choose, software

START_SECONDS = 60.0
_CONNECT_SECONDS = 5.0
_SECONDS_FOR_THE_BUSY = 1.0
_LEAST_SECONDS_FOR_THE_SLOW = 10.0


class _Claim(NamedTuple):
    """What is asked of one node."""

    identity: str
    name: str
    processors: int
    gpus: int
    is_free: bool


@contextmanager
def pool_on(address: object, target: TargetLike) -> Iterator[DevicePool]:
    """Leaving it ends its actors, and the Ray session unless that was there before."""
    wish = Wish.of(target)
    with ExitStack() as stack:
        ray = _connect(address, stack)
        actors = {claim: _start_actor(ray, claim) for claim in _claims(ray, wish)}
        for actor in actors.values():
            stack.callback(_kill, ray, actor)
        chosen, unlike = choose(wish, _offers(actors, wish))
        first = next(iter(chosen.values()))
        if unlike:
            _warn(f"Only the cluster's {first.model} is used, and not its {' or '.join(unlike)}.")
        for claim in actors.keys() - chosen.keys():
            _kill(ray, actors[claim])
        links = [ActorLink(actors[x], x.name, x.processors, offer) for x, offer in chosen.items()]
        yield stack.enter_context(closing(DevicePool(first.hardware, links)))
    if lost := [link.name for link in links if link.has_failed]:
        sequel = "The others went on." if len(lost) < len(links) else "This is the best so far."
        _warn(f"{len(lost)} of {len(links)} workers were lost: {', '.join(lost)}. {sequel}")


def _connect(address: object, stack: ExitStack) -> Any:
    endpoint = None if address == "auto" else _endpoint(address)
    try:
        import ray
    except ImportError as error:
        raise TargetError(
            'cluster needs Ray, which is not installed. Install this package\'s extra "ray", '
            'or run: pip install "ray[client]"'
        ) from error
    if ray.is_initialized():
        if endpoint:
            _warn(f'The Ray session that is open is used, be it {address} or not. Pass "auto".')
        return ray
    try:
        if endpoint:  # Ray would go on trying for minutes.
            socket.create_connection(endpoint, _CONNECT_SECONDS).close()
        stack.callback(ray.shutdown)
        _open_session(ray, address)
    except ConnectionAbortedError as error:
        raise TargetError(
            f'The Ray cluster "{address}" answers, but could not start a server for this client. '
            "Start its head with `GRPC_ENABLE_FORK_SUPPORT=0 ray start --head`. "
            f"It says: {str(error).strip().splitlines()[-1]}"
        ) from error
    except Exception as error:
        raise TargetError(
            f'The Ray cluster "{address}" cannot be reached: {summary(error).rstrip(".")}. '
            "One is started with `ray start --head`."
        ) from error
    return ray


def _open_session(ray: Any, address: object) -> None:
    """The head forks a server for each client, which gRPC's fork handlers now and then abort."""
    for attempts_left in (2, 1, 0):
        try:
            with _without_uv_hook(ray):
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
            return
        except ConnectionAbortedError:
            if not attempts_left:
                raise
            ray.shutdown()


@contextmanager
def _without_uv_hook(ray: Any) -> Iterator[None]:
    """Under `uv run`, Ray would upload the working folder and build an environment on each node.
    It reads its variable as it is imported, which may have been long ago."""
    settings, name = ray._private.ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
    before = getattr(settings, name)
    setattr(settings, name, before and name in os.environ)
    try:
        yield
    finally:
        setattr(settings, name, before)


def _endpoint(address: object) -> tuple[str, int]:
    if isinstance(address, str):
        with suppress(ValueError):
            parts = urlsplit(address if "://" in address else f"//{address}")
            port = parts.port or (10001 if parts.scheme else None)
            if parts.scheme in ("ray", "") and parts.hostname and port:
                return parts.hostname, port
    raise ArgumentError(
        f'cluster must be "auto" or an address such as "ray://head:10001", not {address!r}.'
    )


def _claims(ray: Any, wish: Wish) -> list[_Claim]:
    """A CPU is timed only with the whole node. GPUs come with their share of its processors."""
    resource, claims = "GPU" if wish.is_gpu else "CPU", []
    nodes = [x for x in ray.nodes() if x["Alive"] and x["Resources"].get(resource, 0) >= 1]
    if not nodes:
        raise TargetError(
            f"No node of the Ray cluster has a {resource}. Add one with `ray start --address=...`."
        )
    free_on = _free_resources(ray)
    for node in nodes:
        identity, total = node["NodeID"], node["Resources"]
        free, name = free_on.get(identity, total), f"{node['NodeManagerAddress']} ({identity[:8]})"
        if wish.is_gpu:
            gpus = int(free.get("GPU", 0)) or int(total["GPU"])
            share = min(total.get("CPU", 0) * gpus / total["GPU"], free.get("CPU", 0))
            if not (is_free := free.get("GPU", 0) >= 1):
                share = total.get("CPU", 0)
            claims.append(_Claim(identity, name, int(share), gpus, is_free))
        else:
            is_free = free.get("CPU") == total["CPU"]
            claims.append(_Claim(identity, name, int(total["CPU"]), 0, is_free))
    return claims


def _free_resources(ray: Any) -> dict[str, dict[str, float]]:
    """By node, or nothing if Ray will not say. A client has to ask from inside the cluster."""

    def look() -> Any:
        from ray._private.state import available_resources_per_node

        return available_resources_per_node()

    with suppress(Exception):
        return dict(ray.get(ray.remote(num_cpus=0)(look).remote(), timeout=START_SECONDS))
    return {}


def _start_actor(ray: Any, claim: _Claim) -> Any:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return ray.remote(
        num_cpus=claim.processors,
        num_gpus=claim.gpus,
        scheduling_strategy=NodeAffinitySchedulingStrategy(claim.identity, soft=False),
        # More than its devices hold, so that no pulse or cancellation queues behind trials.
        max_concurrency=2 * claim.processors + 4 * claim.gpus + 16,
    )(host_class()).remote()


def _offers(actors: dict[_Claim, Any], wish: Wish) -> dict[_Claim, Sequence[Offer]]:
    ours = software()
    greetings = {
        claim: actor.greet.remote(ours, pack("offers", wish, claim.processors)).future()
        for claim, actor in actors.items()
    }
    _await(greetings)
    offers, refusals = {}, []
    for claim, greeting in greetings.items():
        if not greeting.done():
            refusals.append(f"{claim.name} is busy with other work, or does not answer.")
        elif error := greeting.exception():
            refusals.append(f"{claim.name} failed: {summary(error)}")
        elif isinstance(reply := greeting.result(), str):
            raise TargetError(f"The node {claim.name} {reply}. Install the same as here: {ours}.")
        else:
            try:
                if offered := unpack(reply):
                    offers[claim] = offered
                else:
                    refusals.append(f"{claim.name} has no GPU that is supported.")
            except AutoschedError as refusal:
                refusals.append(f"{claim.name} says: {refusal}")
    if not offers:
        raise TargetError(f"No node of the Ray cluster can be used. {' '.join(refusals[:3])}")
    if refusals:
        _warn(f"{len(refusals)} of {len(actors)} nodes are left out. {' '.join(refusals[:3])}")
    return offers


def _await(greetings: dict[_Claim, Future[Any]]) -> None:
    """Once a node has answered, a slow one gets as long again, and a busy one hardly any time."""
    started = time.monotonic()
    for _ in greetings:
        unanswered = [each for each in greetings.values() if not each.done()]
        if not any(each.done() and not each.exception() for each in greetings.values()):
            wait(unanswered, started + START_SECONDS - time.monotonic(), "FIRST_COMPLETED")
    free = [greeting for claim, greeting in greetings.items() if claim.is_free]
    wait(free, max(_LEAST_SECONDS_FOR_THE_SLOW, time.monotonic() - started))
    wait(greetings.values(), _SECONDS_FOR_THE_BUSY)


def _kill(ray: Any, actor: Any) -> None:
    """Its workers end with it."""
    with suppress(Exception):  # The cluster may be gone.
        ray.kill(actor)


def _warn(message: str) -> None:
    warnings.warn(message, AutoschedWarning, stacklevel=2)
