"""Every private name of Dask, distributed, zarr, s3fs and botocore that daskblas uses, one library to a file.

Any release of those libraries may drop such a name. daskblas then loses only the feature that needs it.
"""

from __future__ import annotations

import functools
import pkgutil
import warnings
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Private:
    """`name` is "module:attribute", as for `pkgutil.resolve_name`. `loss` says what goes without it."""

    name: str
    loss: str

    @functools.cached_property
    def value(self) -> Any:
        """What the name stands for, looked up at its first use; None, with one warning, if it is gone."""
        try:
            return pkgutil.resolve_name(self.name)
        except (ImportError, AttributeError):
            name = self.name.replace(":", ".")
            message = f"the installed {name.split('.')[0]} has no {name}, so {self.loss}: upgrade daskblas"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
            return None
