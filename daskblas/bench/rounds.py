"""The rounds of a case: its contenders in turn, several times."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask
from threadpoolctl import threadpool_limits

from daskblas.bench.cases import OURS, Case, Scenario
from daskblas.bench.clusters import CORES, Workers
from daskblas.bench.rates import measure_rates
from daskblas.bench.samples import Note, Results, Sample, describe_process, unit_of
from daskblas.bench.testbed import Testbed
from daskblas.bench.trial import Trial
from daskblas.storage.remote import redact

LIMIT_SECONDS = 900
_IN_MEMORY_ROUNDS = 3  # for each repeat, since they take a fraction of a second


def _follows_an_interrupt(error: BaseException | None) -> bool:
    """Ctrl-C also ends the workers and the server, so tidying up after it can fail."""
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


@dataclass(frozen=True)
class Rounds:
    """A peer is not run again once its runs of a case have taken `patience` seconds.

    `limit` is that of `Trial`. `keep` is called before a peer's first run, which may end this process.
    """

    testbed: Testbed
    results: Results
    folder: Path
    repeats: int = 3
    patience: float = 20
    contenders: Sequence[str] | None = None
    with_rates: bool = True
    say: Callable[[str], None] = lambda text: None
    limit: float = LIMIT_SECONDS
    keep: Callable[[], None] = lambda: None

    def measure(self, case: Case) -> None:
        """Add to the results. A contender that fails gets a note, and the others go on."""
        if not (running := self._able(case)):
            return
        rates = self.rates(case.scenario) if self.with_rates and "daskblas" in running else None
        self.say(f"{case.name}: {case.title}")
        spent: Counter[str] = Counter()
        repeats = range(self.repeats)
        if case.scenario.store == "memory" and self.repeats > 1:
            repeats = range(-1, _IN_MEMORY_ROUNDS * self.repeats)  # the first is not counted
        settings = {} if rates is None else {"daskblas.rates": str(rates)}
        with dask.config.set(settings), Trial(case, self.testbed, limit=self.limit) as trial:
            metadata = {
                "title": case.title,
                "encoding": case.scenario.encoding,
                "rates": rates and rates.name,
            }
            metadata |= self._describe(case.scenario)
            for repeat, contender in itertools.product(repeats, list(running)):
                is_slow = contender not in OURS and repeat > 0 and spent[contender] >= self.patience
                if is_slow or contender not in running:
                    continue
                if contender not in OURS and repeat == repeats[0]:
                    self.keep()
                try:
                    figures = trial.run(contender)
                except Exception as error:
                    if _follows_an_interrupt(error):
                        raise KeyboardInterrupt from None
                    running.remove(contender)
                    self._note(case, contender, "failed", f"{type(error).__name__}: {error}")
                    continue
                if repeat >= 0:
                    spent[contender] += figures["seconds"]  # type: ignore[assignment]
                    self.say(f"  {contender:<9}{figures['seconds']:8.3f} s")
                    self.results.samples += [
                        Sample(case.name, contender, repeat, metric, value, unit_of(metric), metadata)
                        for metric, value in figures.items()
                    ]

    def rates(self, scenario: Scenario) -> Path:
        """The file with the rates of this scenario's workers and store. They are measured once."""
        name, workers = "rates", scenario.workers
        if workers is None:
            name += "-noclient"
        elif workers.threads != Workers.threads:
            name += "-threads"
        if scenario.store in ("s3", "slow"):
            name += f"-{scenario.store}"
        if not (path := self.folder / f"{name}.json").exists():
            self.say(f"{name}: measuring the kernels, the store and the workers")
            store, metadata = self.testbed.store(scenario), self._describe(scenario)
            with threadpool_limits(CORES, user_api="blas"):
                rates = measure_rates(store.folder, store.options)
            rates.save(path)
            self.results.samples += [Sample(name, "machine", 0, *x, metadata) for x in rates.samples()]
        return path

    def _able(self, case: Case) -> list[str]:
        if (reason := self.testbed.obstacle(case)) is not None:
            self._note(case, "all", "skipped", reason)
            return []
        able = []
        for contender in self.contenders or case.contenders:
            reason = self.testbed.obstacle(case, contender)
            if contender not in case.problem.ways:
                reason = "it has no such routine"
            if reason is None:
                able.append(contender)
            else:
                self._note(case, contender, "skipped", reason)
        return able

    def _note(self, case: Case, contender: str, outcome: str, reason: str) -> None:
        reason = " ".join(redact(reason).split())
        self.results.notes.append(Note(case.name, contender, outcome, reason))
        if outcome == "failed":
            self.say(f"  {contender} failed: {reason}")

    def _describe(self, scenario: Scenario) -> dict[str, Any]:
        """Starts the scenario's cluster."""
        found = {"store": scenario.store, "task_memory": dask.config.get("daskblas.memory", None)}
        if (client := self.testbed.client(scenario.workers)) is None:
            return found | {"workers": 0, "threads": CORES}
        workers = client.scheduler_info(n_workers=-1)["workers"]
        [first] = client.run(describe_process, workers=[min(workers)]).values()
        return found | {
            "workers": len(workers),
            "threads": sum(worker["nthreads"] for worker in workers.values()),
            "worker_memory_bytes": workers[min(workers)]["memory_limit"],
            **{f"worker_{name}": first[name] for name in ("cpu", "blas", "blas_threads")},
        }
