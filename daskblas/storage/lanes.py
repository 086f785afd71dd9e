"""Threads that keep requests in flight beside a task. They add to that task's meter."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import TypeVar

from daskblas.core.meter import phase
from daskblas.storage.halting import task_context

T = TypeVar("T")


def for_each(action: Callable[[T], object], items: Iterable[T], threads: int) -> None:
    """Do `action` for every item, `threads` at a time. None is still running when this returns or raises."""
    items = list(items)
    if threads <= 1 or len(items) <= 1:
        for item in items:
            action(item)
        return
    drain = partial(_drain, action, deque(items))
    with ThreadPoolExecutor(threads, thread_name_prefix="daskblas-io") as pool:
        for thread in [pool.submit(task_context().run, drain) for _ in islice(items, threads)]:
            thread.result()


def _drain(action: Callable[[T], object], waiting: deque[T]) -> None:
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


def as_they_come(
    action: Callable[[T], object], batches: Iterable[Iterable[T]], early: int, threads: int
) -> None:
    """`for_each` over all batches. `early` threads work while batches are being made; then `threads`."""
    waiting: deque[T] = deque()
    begun: list[Future[None]] = []
    drain = partial(_drain, action, waiting)
    with ThreadPoolExecutor(max(early, threads), thread_name_prefix="daskblas-io") as pool:

        def keep_busy(count: int) -> None:
            for thread in [thread for thread in begun if thread.done()]:
                begun.remove(thread)
                thread.result()
            begun.extend(pool.submit(task_context().run, drain) for _ in range(count - len(begun)))

        try:
            for batch in batches:
                waiting.extend(batch)
                keep_busy(early)
            with phase("write"):
                keep_busy(threads)
                for thread in begun:
                    thread.result()
                drain()  # a thread may have been on its way out when the last batch came
        finally:
            waiting.clear()


@contextmanager
def prefetched(items: Iterator[T], ahead: int = 1) -> Iterator[Iterator[T]]:
    """Iterate over `items`, none of them None, while a thread makes up to `ahead` of the next ones."""
    coming: deque[Future[T | None]] = deque()
    with ThreadPoolExecutor(1, thread_name_prefix="daskblas-prefetch") as pool:

        def fetch() -> None:
            coming.append(pool.submit(task_context().run, lambda: next(items, None)))

        def stream() -> Iterator[T]:
            while True:
                with phase("read"):
                    item = coming.popleft().result() if ahead else next(items, None)
                if item is None:
                    return
                if ahead:
                    fetch()
                yield item

        for _ in range(ahead):
            fetch()
        try:
            yield stream()
        finally:
            pool.shutdown(cancel_futures=True)
