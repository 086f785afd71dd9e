"""The stand-in's memory and streams. Work is done at once, but counts as queued until it is waited for."""

import threading
import weakref
from collections import Counter

import numpy as np


class OutOfMemoryError(MemoryError):
    pass


class CUDARuntimeError(RuntimeError):
    pass


class RaceError(AssertionError):
    pass


class Gpu:
    def __init__(self, memory):
        self.memory, self.used, self.peak = memory, 0, 0
        self.taken = 0
        """What other programs hold."""
        self.pool, self.allocator = 0, None
        """What RMM holds, and CuPy can use only through RMM's allocator."""
        self.can_pin = True
        self.counts, self.faults = Counter(), []
        self.lock = threading.RLock()
        self.null_stream = Stream(null=True)
        self.pinned = weakref.WeakSet()

    @property
    def free(self):
        shares_pool = self.allocator is RMM_ALLOCATOR
        return self.memory - self.taken - self.used - (0 if shares_pool else self.pool)

    def count(self, **amounts):
        with self.lock:
            self.counts.update(amounts)

    def fault(self, message):
        """Also noted, since a destructor cannot raise and a caller might catch it."""
        self.faults.append(message)
        return RaceError(message)


gpu = None
RMM_ALLOCATOR = object()


def set_allocator(allocator=None):
    gpu.allocator = allocator


def memGetInfo():
    return min(gpu.free, gpu.memory - gpu.taken - gpu.pool), gpu.memory


def get_current_stream(device_id=-1):
    return gpu.null_stream


class Stream:
    def __init__(self, null=False, non_blocking=False):
        assert null or non_blocking, "a blocking stream takes turns with the null stream: nothing overlaps"
        self.epoch, self.sources = 0, []

    def synchronize(self):
        with gpu.lock:
            self.epoch += 1
            sources, self.sources = self.sources, []
        if any(values.tobytes() != before for values, before in sources):
            raise gpu.fault("host memory changed while a transfer from it was queued")


class Allocation:
    """A pool may hand out memory that work on the same stream still uses, so allocating counts as a write."""

    nbytes = 0

    def __init__(self, nbytes):
        self._gpu, self._home, self._queued = gpu, get_current_stream(), {}
        with gpu.lock:
            if nbytes > gpu.free:
                raise OutOfMemoryError(f"Out of memory allocating {nbytes:,} bytes")
            self.nbytes = nbytes
            gpu.used += nbytes
            gpu.peak = max(gpu.peak, gpu.used)
        self.use(self._home, writes=True)

    def _waiting(self, but):
        return [wrote for (s, wrote), epoch in self._queued.items() if s is not but and epoch == s.epoch]

    def use(self, stream, writes):
        with self._gpu.lock:
            if any(writes or wrote for wrote in self._waiting(but=stream)):
                raise self._gpu.fault("two streams use one array, and neither has waited for the other")
            self._queued[stream, writes] = stream.epoch

    def __del__(self):
        with self._gpu.lock:
            self._gpu.used -= self.nbytes
            if self._waiting(but=self._home):
                self._gpu.fault("an array was freed while another stream used it")


class PinnedMemory:
    def __init__(self, size, flags=0):
        if not gpu.can_pin:
            raise CUDARuntimeError("cudaErrorMemoryAllocation: out of memory")
        self.size = size


class PinnedMemoryPointer(bytearray):
    __hash__ = object.__hash__

    def __init__(self, mem, offset):
        super().__init__(b"\xff" * (mem.size - offset))
        with gpu.lock:
            gpu.pinned.add(self)

    def __eq__(self, other):
        return self is other


def is_pinned(values):
    with gpu.lock:
        return any(np.may_share_memory(values, np.frombuffer(memory, np.uint8)) for memory in gpu.pinned)
