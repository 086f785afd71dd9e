"""The airspeed-velocity suite. docs/bench.md describes it."""

import os
import sys
from pathlib import Path

# They keep OpenBLAS from its best kernels, and it reads them when NumPy is imported.
for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(name, None)

# asv imports this package without putting it on the path, which is all that the workers inherit.
sys.path.append(str(Path(__file__).resolve().parents[1]))
