"""W1 to W8 and small problems, beside their peers. `daskblas.bench.cases` defines them."""

from __future__ import annotations

from daskblas.bench.samples import Results

from ._harness import CASES, Tracked, measure


class W1(Tracked):
    """An 8192³ product, zarr to zarr on local disk."""

    params = (["W1"], ["daskblas", "dask", "ram", "cubed"])

    def setup_cache(self) -> Results:
        return measure(*self.params)


class W2(Tracked):
    """W1 on MinIO, which also does the counting."""

    params = (["W2"], ["daskblas", "dask"])

    def setup_cache(self) -> Results:
        return measure(*self.params)


class W3(Tracked):
    """x·xᵀ for standardised genotypes, with means that are given or lazy."""

    params = (["W3", "W3-lazy"], ["daskblas", "dask", "ram"])

    def setup_cache(self) -> Results:
        return measure(*self.params)


class W4(Tracked):
    """QR of 2²¹ × 128, with condition numbers of 1e3 and 1e12."""

    params = (["W4", "W4-hard"], ["daskblas", "dask", "ram", "cubed"])

    def setup_cache(self) -> Results:
        return measure(*self.params)


class W5(Tracked):
    """`lstsq` on the matrix of W4."""

    params = (["W5"], ["daskblas", "dask", "ram"])

    def setup_cache(self) -> Results:
        return measure(*self.params)


class W6(Tracked):
    """200 Jacobi steps on 8192² beside deep halos, and 10 beside a `map_overlap` for each."""

    params = (["W6", "W6-stepwise"], ["daskblas", "dask", "ram"])

    def setup_cache(self) -> Results:
        return measure(*self.params)


class W7(Tracked):
    """Cholesky of 12288², and a solve with it in mixed precision."""

    params = (["W7", "W7-mixed"], ["daskblas", "dask", "ram"])

    def setup_cache(self) -> Results:
        return measure(*self.params)


class W8(Tracked):
    """`solve` for a general 8192², also in mixed precision."""

    params = (["W8", "W8-mixed"], ["daskblas", "dask", "ram"])

    def setup_cache(self) -> Results:
        return measure(*self.params)


class SmallWithClient(Tracked):
    """Each routine on 2000², from memory to memory."""

    params = ([name for name in CASES if name.startswith("client-")], ["daskblas", "dask"])

    def setup_cache(self) -> Results:
        return measure(*self.params)


class SmallWithoutClient(Tracked):
    """The same on the threads of one process."""

    params = ([name for name in CASES if name.startswith("memory-")], ["daskblas", "dask"])

    def setup_cache(self) -> Results:
        return measure(*self.params)
