"""The workloads beside much larger ones: time should grow with the work, and memory not at all."""

from __future__ import annotations

from daskblas.bench.samples import Results

from ._harness import CASES, Sample, Tracked, Workload, measure, median


class W1Deep(Tracked):
    """W1, and W1 with an inner axis 10 times as long."""

    params = (["W1", "W1-deep"], ["daskblas"])

    def setup_cache(self) -> Results:
        return measure(*self.params, repeats=1)


class TenTimesTheRows(Tracked):
    """W4 and W5, and both with 10 times the rows. It needs 45 GB of disk."""

    params = (["W4", "W4-long", "W5", "W5-long"], ["daskblas"])

    def setup_cache(self) -> Results:
        return measure(*self.params, repeats=1)


class W6Large(Tracked):
    """W6, and the same steps on 25,000² (5 GB)."""

    params = (["W6", "W6-large"], ["daskblas"])

    def setup_cache(self) -> Results:
        return measure(*self.params)


class W7Large(Workload):
    """Cholesky of 24,576² (4.5 GiB), against the rate of NumPy's product of W1 in RAM."""

    params = (["flops_per_second: daskblas / ram", "daskblas.seconds", "daskblas.peak_bytes"],)

    def setup_cache(self) -> dict[str, Sample]:
        found = {}
        for case, contender, share in (("W7-large", "daskblas", 1 / 3), ("W1", "ram", 2)):
            results, side = measure([case], [contender]), len(CASES[case].problem.inputs[0].values())
            sample = {name: median(results, case, contender, name) for name in ("seconds", "peak_bytes")}
            found[contender] = sample | {"flops_per_second": share * side**3 / sample["seconds"]}
        return found
