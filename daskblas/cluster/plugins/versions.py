"""Finding the processes that lack the client's daskblas, and keeping its tasks away from such workers."""

from __future__ import annotations

import asyncio
import io
import pickle
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib import import_module
from typing import Any

import cloudpickle
import numpy as np
from dask.task_spec import DataNode
from distributed import rpc

from daskblas.cluster.plugins.base import MANAGED, UNFIT, Plugin, ask_for, is_fit, is_managed
from daskblas.cluster.tags import tag_of
from daskblas.errors import UsageError

_MOST_NAMED = 3
_STATUS_CHANGE = "worker-status-change"
_SECONDS_TO_ANSWER = 20


def refusal(answers: dict[str, str]) -> UsageError:
    """`answers` has the complaint of each process, by a name such as "the scheduler"."""
    unfit, wanted = [f"{who} {answer}" for who, answer in sorted(answers.items())], _version()
    more = f"; and {len(unfit) - _MOST_NAMED} more" if len(unfit) > _MOST_NAMED else ""
    return UsageError(
        f"{'; '.join(unfit[:_MOST_NAMED])}{more}: install daskblas {wanted}, as the client has, "
        "on the scheduler and the workers, and restart them"
    )


def _version() -> str:
    return import_module("daskblas").__version__


def version_check() -> Callable[[], str | None]:
    """A function that says what is wrong with the daskblas of the process that calls it, if anything is.

    What is defined inside a function travels as code, and so runs where daskblas is missing.
    """
    wanted = _version()

    def complaint() -> str | None:
        try:
            version = getattr(import_module("daskblas"), "__version__", None)
        except Exception as error:
            absent = isinstance(error, ModuleNotFoundError) and error.name == "daskblas"
            return "lacks daskblas" if absent else f"cannot import daskblas ({error})"
        if version is None:  # some folder of that name
            return "lacks daskblas"
        return None if version == wanted else f"has daskblas {version}"

    return complaint


class SpareUnfitWorkers(Plugin):
    """An unfit worker serves other jobs only: what needs daskblas asks for a resource that it lacks."""

    name = "daskblas-unfit-workers"

    async def start(self, scheduler: Any) -> None:
        await super().start(scheduler)
        self._change = scheduler.stream_handlers[_STATUS_CHANGE]
        self._held: dict[str, list[dict[str, Any]]] = {}
        scheduler.stream_handlers[_STATUS_CHANGE] = self._change_when_known
        await self._look_at(list(scheduler.workers.values()))

    async def close(self) -> None:
        self.scheduler.stream_handlers[_STATUS_CHANGE] = self._change

    def _change_when_known(self, **message: Any) -> None:
        """A worker exits if it is sent a task that it cannot load, so it is first asked what it has."""
        worker = self.scheduler.workers.get(message["worker"])
        if worker is None or worker.status.name != "init":
            self._change(**message)
            return
        if worker.address not in self._held:
            self.scheduler.loop.add_callback(self._admit, worker)
        self._held.setdefault(worker.address, []).append(message)

    async def _admit(self, worker: Any) -> None:
        try:
            await self._look_at([worker])
        finally:
            for message in self._held.pop(worker.address):
                self._change(**message)

    async def _look_at(self, workers: list[Any]) -> None:
        await asyncio.gather(*map(self._ask, workers))
        if not all(map(is_fit, workers)):
            self._restrict(list(self.scheduler.tasks.values()))

    async def _ask(self, worker: Any) -> None:
        with suppress(OSError):  # it has left, or hangs
            async with rpc(worker.address, connection_args=self.scheduler.connection_args) as remote:
                asking = remote.run(function=cloudpickle.dumps(version_check()), args=pickle.dumps(()))
                if answer := (await asyncio.wait_for(asking, _SECONDS_TO_ANSWER)).get("result"):
                    worker.extra = worker.extra | {UNFIT: answer}

    def update_graph(self, scheduler: Any, *, tasks: list[Any], **_: Any) -> None:
        if not all(map(is_fit, scheduler.workers.values())):
            self._restrict(self.tasks(tasks))

    def _restrict(self, tasks: Iterable[Any]) -> None:
        """Dask's own tasks may need daskblas too, such as those that slice what `from_zarr` has opened."""
        found = set()
        for task in tasks:
            if task.run_spec is not None and (tag_of(task.run_spec) or _refers_to_daskblas(task.run_spec)):
                found |= {task, *(task.dependents if isinstance(task.run_spec, DataNode) else ())}
        for task in found:
            if not (is_managed(task) or task.loose_restrictions or task.state == "processing"):
                task.annotations = (task.annotations or {}) | {MANAGED: True}
                ask_for(task, 1)
                if task.state == "queued":  # the queue heeds no restrictions
                    self.reschedule(task)


class _ModuleSearch(cloudpickle.Pickler):
    """Pickling visits everything that a task could use. Nothing is kept."""

    has_found = False

    def persistent_id(self, item: Any) -> int | None:
        module = getattr(item if callable(item) else type(item), "__module__", None)
        self.has_found |= str(module).partition(".")[0] == "daskblas"
        return 0 if self.has_found or isinstance(item, np.ndarray | bytes) else None


def _refers_to_daskblas(task: Any) -> bool:
    searcher = _ModuleSearch(io.BytesIO())
    with suppress(Exception):
        searcher.dump(task)
    return searcher.has_found
