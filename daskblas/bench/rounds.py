"""The rounds of a case: its contenders in turn, several times."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import dask

from daskblas.bench.cases import Case
from daskblas.bench.samples import Note, Results, Sample, describe_process, unit_of
from daskblas.bench.trial import Trial
from daskblas.bench.venue import Venue
from daskblas.storage.remote import redact

_IN_MEMORY_ROUNDS = 3  # for each repeat, since they take a fraction of a second


@dataclass(frozen=True)
class Rounds:
    """A peer is not run again once its runs of a case have taken `patience` seconds."""

    venue: Venue
    results: Results
    repeats: int = 3
    patience: float = 20
    contenders: Sequence[str] | None = None
    say: Callable[[str], None] = lambda text: None

    def measure(self, case: Case) -> None:
        """Add to the results. A contender that fails gets a note, and the others go on."""
        if not (running := self._able(case)):
            return
        self.say(f"{case.name}: {case.title}")
        spent: Counter[str] = Counter()
        repeats = range(self.repeats)
        if case.setting.store == "memory":
            repeats = range(-1, _IN_MEMORY_ROUNDS * self.repeats)  # the first is not counted
        with Trial(case, self.venue) as trial:
            metadata = {"title": case.title} | _describe(case, trial)
            for repeat, contender in itertools.product(repeats, list(running)):
                is_slow = contender != "daskblas" and repeat > 0 and spent[contender] >= self.patience
                if is_slow or contender not in running:
                    continue
                try:
                    figures = trial.run(contender)
                except Exception as error:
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

    def _able(self, case: Case) -> list[str]:
        if (reason := self.venue.obstacle(case)) is not None:
            self._note(case, "all", "skipped", reason)
            return []
        able = []
        for contender in self.contenders or case.contenders:
            reason = self.venue.obstacle(case, contender)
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


def _describe(case: Case, trial: Trial) -> dict[str, Any]:
    found = {
        "store": case.setting.store,
        "encoding": case.setting.encoding,
        "threads": trial.cores,
        "task_memory": dask.config.get("daskblas.memory", None),
        "workers": 0,
    }
    if trial.client is not None:
        workers = trial.client.scheduler_info(n_workers=-1)["workers"]
        [first] = trial.client.run(describe_process, workers=[min(workers)]).values()
        found |= {"workers": len(workers), "worker_memory_bytes": workers[min(workers)]["memory_limit"]}
        found |= {f"worker_{name}": first[name] for name in ("cpu", "blas", "blas_threads")}
    return found
