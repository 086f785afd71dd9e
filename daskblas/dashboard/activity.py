"""What a cluster's daskblas tasks plan to do and have done. It grows with the live tasks, not with time.

That is why an event is added to sums here and then dropped, whereas `cluster.run` keeps each for its report.
"""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from daskblas.cluster.calls import SERIES
from daskblas.cluster.events import planned_work, work_done
from daskblas.cluster.tags import Tag
from daskblas.core.trace import Event
from daskblas.dashboard.runs import CHARTED, MOST_SHAPES, Run, Sums, Work

RUNS_KEPT = 30
"""Of those that have ended."""
DEPARTED_KEPT = 16
_PREPARING = ("stage", "reduce")  # routines whose tags have the shapes of the routine that they serve

State = Literal["open", "finished", "dropped"]


def routine_of(task_name: str) -> str:
    """`tsqr` for `tsqr-leaf`."""
    return task_name.partition("-")[0]


@dataclass(slots=True, eq=False)
class _PlannedTask:
    """A metered task; or, with no `routine`, an output of a graph, by which all its failures show."""

    run: Run
    graph: Work
    routine: str | None
    work: int
    done: float = 0.0
    state: State | None = None
    has_started: bool = False
    has_finished: bool = False

    def set_done(self, amount: float) -> None:
        self.graph.done += amount - self.done
        self.done = amount


@dataclass(slots=True)
class Attempt:
    """One that is running: its latest event, when that came, and when its flops last grew."""

    task: _PlannedTask | None
    event: Event
    heard: float
    heard_of_flops: float


class Activity:
    """`routines` and `workers` only ever count up; a worker's sums go when the worker does.

    A `stimulus` is Dask's name for an event, such as a new graph, and all the transitions that it causes.
    """

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self.clock = clock
        self.runs: list[Run] = []
        self.routines: defaultdict[str, Sums] = defaultdict(Sums)
        self.workers: defaultdict[str, Sums] = defaultdict(Sums)
        self.attempts: dict[str, Attempt] = {}
        self.tasks: dict[str, _PlannedTask] = {}
        self.calls: dict[str, Run] = {}
        """The calls and series that may get more graphs, by id."""
        self._graph: tuple[str, Run, Work] | None = None

    def submitted(self, stimulus: str, client: str | None, call: str | None = None) -> None:
        """The tasks that open in `stimulus` are a new graph. `call` is the id in its annotation."""
        now, work = self.clock(), Work()
        self.calls = {name: run for name, run in self.calls.items() if run.status(now) == "running"}
        if call is not None and call.startswith(SERIES):
            self.calls.setdefault(call, Run(client, now, "series", stop=now))
        run = self.calls.get(call or "") or Run(client, now, awaits_main_graph=True)
        if run.awaits_main_graph:
            run.restarts += run.work is not None
            run.work, run.awaits_main_graph, run.error = work, False, None
        if run.kind == "series" and not run.open:
            run.longest_pause = max(run.longest_pause, now - run.stop)
        self._graph = stimulus, run, work

    def opened(self, key: str, name: str, tag: Tag | None, stimulus: str) -> None:
        """The task is to run: in a new graph, or again because its worker or its result was lost."""
        task = self.tasks.get(key)
        if self._graph is None or self._graph[0] != stimulus:
            # A task that loses its worker closes and opens in one event, which must not end its run.
            if task and (task.run.stimulus == stimulus or task.run.status(self.clock()) == "running"):
                self._move(task, "open")
                return
            self.submitted(stimulus, task.run.client if task else None)
        assert self._graph is not None
        _, run, graph = self._graph
        if task is not None and task.graph is graph:
            self._move(task, "open")
            return
        self.forget(key, stimulus)
        self.tasks[key] = task = _PlannedTask(run, graph, None, 0)
        if tag is not None and tag.cost is not None:
            task.routine, task.work = routine_of(name), planned_work(tag.cost)
            graph.planned += task.work
            run.routines[task.routine].planned.update(tag.cost._asdict(), tasks=1)
            if tag.shapes and len(run.shapes) < MOST_SHAPES and task.routine not in _PREPARING:
                run.shapes[task.routine, tag.shapes] = None
            if not run.number:
                self._show(run)
        self._move(task, "open")

    def _show(self, run: Run) -> None:
        now = self.clock()
        run.number = self.runs[-1].number + 1 if self.runs else 1
        # A cluster may hold very many running ones, so the search is not made for each.
        if len(self.runs) < 2 * RUNS_KEPT or run.number % RUNS_KEPT == 0:
            ended = sorted((x for x in self.runs if x.status(now) != "running"), key=lambda x: x.stop)
            old = set(ended[:-RUNS_KEPT])
            self.runs = [x for x in self.runs if x not in old]
        self.runs.append(run)

    def closed(self, key: str, stimulus: str, finished: bool = False, error: str | None = None) -> None:
        if (task := self.tasks.get(key)) is None:
            return
        run = task.run
        # Dask releases a waiting task on the way to failing it.
        if task.state != "open" and not (error and run.stimulus == stimulus):
            return
        run.error = run.error or error
        if finished:
            task.has_finished = True
            task.set_done(task.work)
        run.stimulus = stimulus
        self._move(task, "finished" if task.has_finished else "dropped")

    def forget(self, key: str, stimulus: str) -> None:
        self.closed(key, stimulus)
        self.tasks.pop(key, None)

    def _move(self, task: _PlannedTask, state: State) -> None:
        run, before, task.state = task.run, task.state, state
        if task.routine is not None:
            run.routines[task.routine].counts["tasks"] += (state == "finished") - (before == "finished")
        run.open += (state == "open") - (before == "open")
        run.dropped += (state == "dropped") - (before == "dropped")
        if before == "open" and not run.open:
            run.stop = self.clock()

    def hear(self, news: Mapping[str, Any]) -> None:
        """A message of `cluster.calls`."""
        if "begin" in news:
            self.calls[news["call"]] = Run(news["client"], self.clock(), "call", news["begin"])
        task = self.tasks.get(news.get("task", ""))
        if (run := task.run if task else self.calls.get(news.get("call", ""))) is None:
            return
        if "algorithm" in news:
            run.algorithm, run.awaits_main_graph = news["algorithm"], True
        if "residuals" in news:
            run.residuals.target = news["target"]
            run.residuals.extend(news["residuals"])
        if "end" in news:
            del self.calls[news["call"]]
            run.ending, run.error, run.stop = news["end"], news.get("error"), self.clock()

    def client_left(self, client: str | None) -> None:
        """Its calls will never say how they ended. None stands for all clients."""
        for name, run in list(self.calls.items()):
            if run.kind == "call" and client in (None, run.client):
                self.hear({"call": name, "end": "failed" if run.error else "cancelled", "error": run.error})

    def record(self, event: Event) -> None:
        now, worker = self.clock(), event["worker"]
        start = now - event["seconds"]
        if (attempt := self.attempts.pop(event["attempt"], None)) is not None:
            amounts = _counts(event) - _counts(attempt.event)
        else:
            task, amounts = self.tasks.get(event["scheduled_as"]), _counts(event)
            attempt = Attempt(task, event, now, now)
            if task is not None:
                amounts["retries"] += task.has_started
                task.has_started, task.graph.start = True, min(task.graph.start, start)
                if task.state == "open":  # only here does progress go back, and that is a retry
                    task.set_done(0)
        with_task = {**amounts, "tasks": int(event["done"])}
        self.routines[routine_of(event["name"])].add(with_task, start, now)
        self.workers[worker].add(with_task, start, now)
        if (task := attempt.task) is not None and task.routine is not None:
            if task.state == "open":
                task.set_done(max(task.done, work_done(event, task.work)))
            task.run.routines[task.routine].add(amounts, start, now)  # whose tasks count once, in _move
            task.run.workers[worker].add(with_task, start, now)
            for name in filter(amounts.get, CHARTED):
                since = attempt.heard_of_flops if name == "flops" else attempt.heard
                task.run.chart(name, amounts[name], since, now)
        if not event["ended"]:
            heard_of_flops = now if amounts["flops"] else attempt.heard_of_flops
            self.attempts[event["attempt"]] = Attempt(task, event, now, heard_of_flops)

    def worker_left(self, worker: str) -> None:
        self.attempts = {name: x for name, x in self.attempts.items() if x.event["worker"] != worker}
        self.workers.pop(worker, None)
        for run in self.runs:
            if worker in run.workers and run.status(self.clock()) == "running":
                run.departed.append(worker)
                if len(run.departed) > DEPARTED_KEPT:
                    run.workers.pop(run.departed.popleft(), None)

    def running(self, run: Run) -> list[Attempt]:
        return [a for a in self.attempts.values() if a.task is not None and a.task.run is run]


def _counts(event: Event) -> Counter[str]:
    return Counter(event["counts"] | {"seconds": event["seconds"]})
