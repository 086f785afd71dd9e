"""Threads that keep requests in flight beside a task. They add to that task's meter."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from typing import TypeVar

from daskblas.meter import phase
from daskblas.storage.halting import task_context

T = TypeVar("T")


def for_each(action: Callable[[T], object], items: Iterable[T], lanes: int) -> None:
    """Do `action` for every item, `lanes` at a time. None is still running when this returns or raises."""
    items = list(items)
    if lanes <= 1 or len(items) <= 1:
        for item in items:
            action(item)
        return
    waiting = deque(items)

    def drain() -> None:
        while True:
            try:
                item = waiting.popleft()
            except IndexError:
                return
            try:
                action(item)
            except BaseException:
                waiting.clear()
                raise

    with ThreadPoolExecutor(lanes, thread_name_prefix="daskblas-io") as pool:
        for lane in [pool.submit(task_context().run, drain) for _ in islice(items, lanes)]:
            lane.result()


@contextmanager
def prefetched(items: Iterator[T], enabled: bool = True) -> Iterator[Iterator[T]]:
    """Iterate over `items`, none of them None, while a thread makes the next one."""
    with ThreadPoolExecutor(1, thread_name_prefix="daskblas-prefetch") as pool:

        def fetch() -> Future[T | None]:
            return pool.submit(task_context().run, lambda: next(items, None))

        def stream(ahead: Future[T | None] | None) -> Iterator[T]:
            while True:
                with phase("read"):
                    item = next(items, None) if ahead is None else ahead.result()
                if item is None:
                    return
                ahead = ahead and fetch()
                yield item

        yield stream(fetch() if enabled else None)
