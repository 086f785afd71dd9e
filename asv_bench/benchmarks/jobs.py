"""The whole jobs, beside the same routine on a plain stored matrix and beside dask.array."""

from __future__ import annotations

from daskblas.bench.samples import Results

from ._harness import Tracked, measure

_ALL = ["daskblas", "plain", "dask"]


class P1(Tracked):
    """Kinship from int8 calls."""

    params = (["P1"], _ALL)

    def setup_cache(self) -> Results:
        return measure(*self.params)


class P2(Tracked):
    """EOFs through xarray, with the climatology in memory."""

    params = (["P2"], _ALL)

    def setup_cache(self) -> Results:
        return measure(*self.params)


class P2Lazy(Tracked):
    """P2 with lazy means."""

    params = (["P2-lazy"], _ALL)

    def setup_cache(self) -> Results:
        return measure(*self.params)


class P3(Tracked):
    """Regression on NetCDF files."""

    params = (["P3"], _ALL)

    def setup_cache(self) -> Results:
        return measure(*self.params)


class P4(Tracked):
    """Kriging, with the matrix as an expression and as a formula."""

    params = (["P4", "P4-formula"], _ALL)

    def setup_cache(self) -> Results:
        return measure(*self.params)


class P5(Tracked):
    """`xr.dot` under `accelerate`."""

    params = (["P5"], _ALL)

    def setup_cache(self) -> Results:
        return measure(*self.params)


class P6(Tracked):
    """(A·B + 1)·Aᵀ."""

    params = (["P6"], _ALL)

    def setup_cache(self) -> Results:
        return measure(*self.params)


class P1Long(Tracked):
    """P1 with 10 times the rows."""

    params = (["P1-long"], ["daskblas"])

    def setup_cache(self) -> Results:
        return measure(*self.params, repeats=1)


class P2Long(Tracked):
    """P2 with 10 times the cells."""

    params = (["P2-long"], ["daskblas"])

    def setup_cache(self) -> Results:
        return measure(*self.params, repeats=1)


class P3Long(Tracked):
    """P3 with 10 times the rows."""

    params = (["P3-long"], ["daskblas"])

    def setup_cache(self) -> Results:
        return measure(*self.params, repeats=1)


class P4Long(Tracked):
    """P4 with 10 times the entries."""

    params = (["P4-long"], ["daskblas"])

    def setup_cache(self) -> Results:
        return measure(*self.params, repeats=1)


class P6Long(Tracked):
    """P6 with 10 times the entries."""

    params = (["P6-long"], ["daskblas"])

    def setup_cache(self) -> Results:
        return measure(*self.params, repeats=1)
