"""Linear algebra by dimension names. Importing this module gives every DataArray the accessor ``daskblas``.

It needs xarray, which the rest of daskblas does not. The modules of this package are private.
"""

from daskblas.xarray._accessor import Accessor

__all__ = ["Accessor"]
