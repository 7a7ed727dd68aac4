"""Several devices of one model, on this machine or on others, and who has work on each."""

import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

from autosched.errors import TuningError
from autosched.hardware import Hardware
from autosched.hardware.cpu import usable_processors
from autosched.hardware.nvidia import Gpu, device_identity, visible_gpus
from autosched.measure.distributed.node import WorkerNode
from autosched.measure.pool import Pool
from autosched.measure.room import Room, room_here
from autosched.measure.workers import Cancelled

_POLL_SECONDS = 0.05


class LinkLost(Exception):
    """The machine is gone, through no fault of a candidate's."""


class WorkersLost(TuningError):
    """No machine is left."""


class Link(ABC):
    """The way to a node."""

    def __init__(self, name: str, builders: int, room: Room) -> None:
        self.name, self.builders, self.room = name, builders, room
        self.lost: Future[None] = Future()
        self._in_order = ThreadPoolExecutor(1)
        self._told: list[Future[Any]] = []
        self._lock = threading.Lock()

    def tell(self, method: str, *arguments: Any) -> Future[Any]:
        """Without waiting. It is done before whatever is told or asked later."""
        with self._lock:
            self._told = [self._in_order.submit(self._call, method, *arguments)]
            return self._told[0]

    def ask(self, method: str, *arguments: Any) -> Any:
        wait(self._told)
        return self._call(method, *arguments)

    def close(self) -> None:
        self._in_order.shutdown()

    @abstractmethod
    def abort(self) -> None:
        """End the calls that are under way."""

    @abstractmethod
    def _call(self, method: str, *arguments: Any) -> Any: ...


class LocalLink(Link):
    def __init__(self, hardware: Hardware, builders: int, gpus: Sequence[Gpu]) -> None:
        super().__init__("this machine", builders, room_here(hardware, gpus))
        self._node = WorkerNode(hardware, builders, gpus)

    def abort(self) -> None:
        self._node.abort()

    def close(self) -> None:
        super().close()
        self._node.close()

    def _call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._node, method)(*arguments)


class PooledDevice(NamedTuple):
    link: Link
    number: int

    @property
    def capacity(self) -> int:
        """Trials at once: enough that its builders need not wait for it, nor it for them."""
        return 2 * -(-self.link.builders // self.link.room.devices) + 2


class DevicePool:
    """It stands where a `Pool` does when there is one device."""

    def __init__(self, hardware: Hardware, links: Sequence[Link]) -> None:
        self.hardware, self.links = hardware, links
        self.builders = sum(link.builders for link in links)
        self.devices = [PooledDevice(link, n) for link in links for n in range(link.room.devices)]
        self.threads = ThreadPoolExecutor(sum(device.capacity for device in self.devices))
        self._taken: Counter[PooledDevice] = Counter()
        self._freed = threading.Condition()
        self._is_closed = False

    def room(self) -> Room:
        """The least that any machine has."""
        device, host, devices = zip(*(link.room for link in self.links), strict=True)
        return Room(min(device), min(host), max(devices))

    def undisturbed(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def least_busy(self, handicaps: Mapping[PooledDevice, float]) -> PooledDevice:
        return min(
            handicaps, key=lambda device: self._taken[device] / device.capacity + handicaps[device]
        )

    @contextmanager
    def reserved(
        self, wanted: Callable[[], Mapping[PooledDevice, float]]
    ) -> Iterator[PooledDevice]:
        """Waits until one of those `wanted` has room for more."""
        with self._freed:
            while True:
                if self._is_closed:
                    raise Cancelled
                if free := {x: h for x, h in wanted().items() if self._taken[x] < x.capacity}:
                    break
                self._freed.wait(_POLL_SECONDS)
            chosen = self.least_busy(free)
            self._taken[chosen] += 1
        try:
            yield chosen
        finally:
            with self._freed:
                self._taken[chosen] -= 1
                self._freed.notify_all()

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        for link in self.links:
            link.abort()
        self.threads.shutdown(cancel_futures=True)
        for link in self.links:
            link.close()


def local_pool(hardware: Hardware) -> Pool | DevicePool:
    """For all of this machine's devices that are `hardware`."""
    gpus = gpus_like(hardware)
    if not gpus or (len(gpus) == 1 and gpus[0].identity == device_identity()):
        return Pool(hardware, builders_among(usable_processors(), hardware.is_gpu))
    builders = builders_among(usable_processors(), len(gpus))
    return DevicePool(hardware, [LocalLink(hardware, builders, gpus)])


def gpus_like(hardware: Hardware) -> list[Gpu]:
    return [gpu for gpu in visible_gpus() if gpu.hardware == hardware] if hardware.is_gpu else []


def builders_among(processors: int, gpus: int) -> int:
    """Each GPU's runner needs a processor, but only now and then if they are few."""
    return max(1, processors - gpus, processors // 2)
