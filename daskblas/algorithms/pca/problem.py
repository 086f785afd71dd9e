"""What is asked of a PCA, and where its results lie in the one array that the graph makes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

DIRECT = ("covariance", "tsqr")
METHODS = (*DIRECT, "krylov")

MEAN, SCALE, FACTOR, VARIANCE = range(-4, 0)
"""The last columns of a feature's row in the table. Z = (a − mean)·factor."""
SINGULAR_VALUES, EXPLAINED, RATIO, PROGRESS = range(-4, 0)
"""The last rows of the table. `PROGRESS` starts with the accuracy and the count of passes."""


@dataclass(frozen=True)
class Problem:
    """The table has a row for each feature, which starts with its k loadings; then, if `transposed`, the
    scores of each sample; and four rows more."""

    samples: int
    features: int
    k: int
    center: bool
    scale: bool
    tolerance: float
    most_iterations: int
    method: str
    precision: str
    """The dtype of the results."""
    transposed: bool = False

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.precision)

    @property
    def double(self) -> np.dtype[Any]:
        return np.result_type(self.dtype, np.float64)

    @property
    def side(self) -> int:
        """The columns of M."""
        return self.samples if self.transposed else self.features

    @property
    def width(self) -> int:
        """Of a Krylov block. Spare vectors speed up convergence, and whole cache lines the products."""
        return -(-(self.k + max(8, self.k // 4)) // 16) * 16

    @property
    def table_shape(self) -> tuple[int, int]:
        return self.features + self.transposed * self.samples + 4, self.k + 4
