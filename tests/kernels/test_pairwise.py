import tracemalloc

import numpy as np
import pytest

from daskblas.kernels.pairwise import PairwiseKernel
from tests.helpers import assert_same, values


@pytest.mark.parametrize("missing", [0, 0.3])
@pytest.mark.parametrize(
    ("batch", "rows", "cols", "depth"), [(1, 600, 1100, 40), (3000, 1, 1, 600), (4, 900, 1, 500)]
)
def test_temporaries_stay_within_what_is_planned(batch, rows, cols, depth, missing):
    kernel = PairwiseKernel(np.dtype(float))
    a, b = values((batch, rows, depth)), values((batch, cols, depth), seed=1)
    a[np.abs(a) < missing] = np.nan
    total, items = np.zeros((batch, rows, cols * kernel.planes)), kernel.item_bytes(a.dtype, b.dtype, True)
    tracemalloc.start()
    try:
        kernel.accumulate(total, a, b)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    in_proportion = (a.size + b.size) * items.panel_temporary + batch * 512 * cols * items.tile_temporary
    assert peak <= min(items.most_temporary, in_proportion)
    both = ~np.isnan(a[-1, -1])
    assert_same(kernel.finished(total)[-1, -1, -1], np.corrcoef(a[-1, -1, both], b[-1, -1, both])[0, 1])
