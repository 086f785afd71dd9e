"""Which back end a task computes on."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

from daskblas.core.machine import DEVICE_COPIES, Device
from daskblas.core.meter import Meter, current_meter, metering
from daskblas.core.summary import format_bytes
from daskblas.errors import BudgetError, UsageError
from daskblas.kernels.backend import HOST, Backend
from daskblas.kernels.cuda.backend import Cuda
from daskblas.kernels.cuda.memory import is_out_of_memory, share_rmm_pool

T = TypeVar("T")

_NO_DEVICE = ("cudaErrorNoDevice", "cudaErrorInsufficientDriver")
_lock = threading.Lock()


class Busy(str):
    """The reason why a GPU cannot be opened now, although it may be later."""


@cache
def _opened() -> Cuda | str:
    try:
        share_rmm_pool()
        with metering(Meter()):
            return Cuda()
    except Exception as error:
        if is_out_of_memory(error):
            raise  # past the cache
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            return "CuPy is not installed: install daskblas with its extra cuda12 or cuda13"
        return _reason(error)


def _reason(error: Exception) -> str:
    reason = f"{type(error).__name__}: {error}"
    if not any(name in reason for name in _NO_DEVICE):
        warnings.warn(f"daskblas cannot use the GPU ({reason})", RuntimeWarning, stacklevel=1)
    return reason


def local_gpu() -> Cuda | str:
    """The GPU of this process, or the reason why it has none."""
    with _lock:
        try:
            return _opened()
        except (MemoryError, RuntimeError) as error:
            return Busy(_reason(error))


@dataclass
class _Request:
    device: Device
    memory: int
    granted: bool = False


_request: ContextVar[_Request | None] = ContextVar("daskblas_device", default=None)


def current_backend() -> Backend:
    """That of the running task. Outside of tasks it is the host."""
    request = _request.get()
    if request is None or request.device == "cpu":
        return HOST
    gpu, needed = local_gpu(), DEVICE_COPIES * request.memory
    if isinstance(gpu, Cuda) and needed <= gpu.memory:
        request.granted = True
        return gpu
    if request.device == "auto":
        return HOST
    if isinstance(gpu, str):
        raise UsageError(f"a task that was planned for a GPU runs where there is none ({gpu})")
    raise BudgetError(
        f"a task needs {format_bytes(needed)} on the GPU, which has {format_bytes(gpu.memory)}: "
        "lower daskblas.memory, or create the client before the result",
        needed,
    )


def run_on(device: Device, memory: int, task: Callable[[], T]) -> T:
    """Call a task that is planned for `memory`. Under "auto", a full GPU sends it back to the host."""
    request = _Request(device, memory)
    token = _request.set(request)
    try:
        try:
            return task()
        except Exception as error:
            if not (request.granted and is_out_of_memory(error)):
                raise
            if device == "gpu":
                raise BudgetError(
                    f"the GPU has no room for a task of up to {format_bytes(DEVICE_COPIES * memory)} "
                    f"({error}): free its memory, lower daskblas.memory, or set daskblas.device to 'cpu'",
                    DEVICE_COPIES * memory,
                ) from None
        request.device = "cpu"
        current_meter().add(retries=1)
        return task()
    finally:
        _request.reset(token)
