"""What a cluster's daskblas tasks plan to do and have done. It grows with the live tasks, not with time."""

from __future__ import annotations

import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from daskblas.core.summary import Cost, work_of
from daskblas.core.trace import Event

PAUSE_SECONDS = 1.0
"""A shorter pause does not end a run, so the many small graphs of an iterative solver are one."""
RUNS_KEPT = 11
DEPARTED_KEPT = 16
HISTORY_SECONDS = 120
CHARTED = ("flops", "bytes_read", "bytes_written")

State = Literal["open", "finished", "dropped"]


def routine_of(task_name: str) -> str:
    """`tsqr` for `tsqr-leaf`."""
    return task_name.partition("-")[0]


def _sums() -> defaultdict[str, float]:
    return defaultdict(int)


@dataclass
class Account:
    """The meters of some tasks, with `seconds` for their whole time, and when they were at work."""

    counts: defaultdict[str, float] = field(default_factory=_sums)
    planned: Counter[str] = field(default_factory=Counter)
    first: float = float("inf")
    last: float = float("-inf")

    def book(self, amounts: Mapping[str, float], start: float, now: float) -> None:
        for name, amount in amounts.items():
            self.counts[name] += amount
        self.first, self.last = min(self.first, start), now


@dataclass
class Run:
    """A time in which the cluster has daskblas tasks, from whichever clients."""

    number: int
    start: float
    stop: float = 0.0
    """When it last had no open task."""
    tasks: Counter[State] = field(default_factory=Counter)
    work: Counter[State] = field(default_factory=Counter)
    routines: defaultdict[str, Account] = field(default_factory=lambda: defaultdict(Account))
    workers: defaultdict[str, Account] = field(default_factory=lambda: defaultdict(Account))
    departed: deque[str] = field(default_factory=deque)
    history: dict[int, defaultdict[str, float]] = field(default_factory=dict)
    """The `CHARTED` amounts by second of the run."""

    def chart(self, name: str, amount: float, since: float, now: float) -> None:
        """Spread `amount` evenly over the time in which it came about."""
        stop = max(now - self.start, 1e-6)
        start = max(0, min(since - self.start, stop - 1e-6))
        oldest = int(stop) - HISTORY_SECONDS
        if int(stop) not in self.history:
            self.history = {second: sums for second, sums in self.history.items() if second >= oldest}
        for second in range(max(int(start), oldest), int(stop) + 1):
            share = (min(stop, second + 1) - max(start, second)) / (stop - start)
            self.history.setdefault(second, _sums())[name] += amount * share


@dataclass(slots=True)
class _Task:
    run: Run
    routine: str
    work: int
    state: State = "open"
    started: bool = False
    has_finished: bool = False


@dataclass(slots=True)
class Attempt:
    task: _Task | None
    worker: str
    heard: float
    heard_of_flops: float
    counts: Mapping[str, float] = field(default_factory=dict)


class Ledger:
    """`routines` and `workers` only ever count up; a worker's account goes when the worker does."""

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self.clock = clock
        self.runs: deque[Run] = deque(maxlen=RUNS_KEPT)
        self.routines: defaultdict[str, Account] = defaultdict(Account)
        self.workers: defaultdict[str, Account] = defaultdict(Account)
        self.attempts: dict[str, Attempt] = {}
        self._tasks: dict[str, _Task] = {}

    def ongoing(self) -> Run | None:
        run = self.runs[-1] if self.runs else None
        return run if run and (run.tasks["open"] or self.clock() - run.stop < PAUSE_SECONDS) else None

    def number_to_join(self) -> int:
        """Of the run that a new task would be part of. One that failed or was cancelled takes no more."""
        run = self.ongoing()
        if run is not None and (run.tasks["open"] or not run.tasks["dropped"]):
            return run.number
        return self.runs[-1].number + 1 if self.runs else 1

    def opened(self, key: str, name: str, cost: Cost) -> None:
        """The task is to run: for the first time, or again because its worker or its result was lost."""
        if (task := self._tasks.get(key)) is not None and task.run is self.ongoing():
            self._move(task, "open")
            return
        number = self.number_to_join()
        if not self.runs or self.runs[-1].number != number:
            self.runs.append(Run(number, self.clock()))
        run = self.runs[-1]
        planned = cost._asdict()
        self._tasks[key] = task = _Task(run, routine_of(name), int(work_of(planned)) + 1)
        run.routines[task.routine].planned.update(planned, tasks=1)
        run.tasks["open"] += 1
        run.work["open"] += task.work

    def closed(self, key: str, finished: bool) -> None:
        if (task := self._tasks.get(key)) is not None:
            task.has_finished |= finished
            state: State = "finished" if task.has_finished else "dropped"
            if state != task.state:
                self._move(task, state)

    def forget(self, key: str) -> None:
        self.closed(key, finished=False)
        self._tasks.pop(key, None)

    def forget_all(self) -> None:
        for key in list(self._tasks):
            self.forget(key)

    def _move(self, task: _Task, state: State) -> None:
        run = task.run
        run.routines[task.routine].counts["tasks"] += (state == "finished") - (task.state == "finished")
        for which, sign in ((task.state, -1), (state, 1)):
            run.tasks[which] += sign
            run.work[which] += sign * task.work
        task.state = state
        if not run.tasks["open"]:
            run.stop = self.clock()

    def record(self, event: Event) -> None:
        now, worker, amounts = self.clock(), event["worker"], _sums()
        if (attempt := self.attempts.get(event["attempt"])) is None:
            task = self._tasks.get(event["scheduled_as"])
            self.attempts[event["attempt"]] = attempt = Attempt(task, worker, now, now)
            if task is not None:
                amounts["retries"], task.started = int(task.started), True
        counts = event["counts"] | {"seconds": event["seconds"]}
        for name in counts.keys() - {"peak_bytes"}:
            amounts[name] += max(0, counts[name] - attempt.counts.get(name, 0))
        start, done = now - event["seconds"], amounts | {"tasks": int(event["done"])}
        self.routines[routine_of(event["name"])].book(done, start, now)
        self.workers[worker].book(done, start, now)
        if (task := attempt.task) is not None:
            task.run.routines[task.routine].book(amounts, start, now)
            task.run.workers[worker].book(done, start, now)
            for name in filter(amounts.get, CHARTED):
                since = attempt.heard_of_flops if name == "flops" else attempt.heard
                task.run.chart(name, amounts[name], since, now)
        attempt.counts, attempt.heard = counts, now
        if amounts["flops"]:
            attempt.heard_of_flops = now
        if event["ended"]:
            del self.attempts[event["attempt"]]

    def worker_left(self, worker: str) -> None:
        self.attempts = {name: attempt for name, attempt in self.attempts.items() if attempt.worker != worker}
        self.workers.pop(worker, None)
        if (run := self.ongoing()) is not None and worker in run.workers:
            run.departed.append(worker)
            if len(run.departed) > DEPARTED_KEPT:
                run.workers.pop(run.departed.popleft(), None)

    def running(self, run: Run) -> list[Attempt]:
        return [a for a in self.attempts.values() if a.task is not None and a.task.run is run]

    def work_done(self, run: Run) -> float:
        """Of the planned work, in finished tasks and in the most advanced attempt at each open one."""
        best: dict[int, float] = {}
        for attempt in self.running(run):
            if (task := attempt.task) is not None and task.state == "open":
                best[id(task)] = max(best.get(id(task), 0), min(task.work, work_of(attempt.counts)))
        return run.work["finished"] + sum(best.values())
