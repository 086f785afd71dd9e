"""Run every benchmark once, as asv does, but in one process and on one cluster, which saves starting them."""

import math
import sys
import tempfile
import time
from contextlib import chdir
from itertools import groupby, product
from pathlib import Path

from asv_runner.discovery import disc_benchmarks


def main() -> None:
    benchmarks = list(disc_benchmarks(str(Path(__file__).parent / "benchmarks")))
    harness = sys.modules["benchmarks._harness"]
    contenders = harness.CONTENDERS
    # Workers stay in the folder in which they started, so none is removed before the end.
    with tempfile.TemporaryDirectory() as folders, harness.testbed():
        for name, family in groupby(benchmarks, key=lambda x: x.name.rsplit(".", 1)[0]):
            start, members, values = time.perf_counter(), list(family), []
            harness.CONTENDERS = [x for x in contenders if _is_worth_its_time(name, x)]
            with chdir(tempfile.mkdtemp(dir=folders)):
                cache = members[0].do_setup_cache()
                for benchmark in members:
                    for arguments in product(*benchmark._params):
                        values.append(_value(benchmark, arguments if cache is None else (cache, *arguments)))
            figures = sum(not math.isnan(value) for value in values)
            print(f"{name:<34}{figures:4} figures{time.perf_counter() - start:6.1f} s", flush=True)


def _is_worth_its_time(family: str, contender: str) -> bool:
    """The whole jobs have many tasks at any size, so their peer and their costlier variants are left out."""
    return not family.startswith("jobs.") or (contender != "dask" and not family.endswith(("Long", "Lazy")))


def _value(benchmark, arguments) -> float:
    instance = benchmark.func.__self__
    try:
        getattr(instance, "setup", lambda *_: None)(*arguments)
    except NotImplementedError:
        return math.nan
    try:
        value = benchmark.func(*arguments)
    finally:
        getattr(instance, "teardown", lambda *_: None)(*arguments)
    return 0.0 if benchmark.type == "time" else float(value)


if __name__ == "__main__":
    main()
