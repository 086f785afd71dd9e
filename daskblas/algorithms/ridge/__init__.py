"""Ridge regression. A penalty changes nothing that TSQR computes, only what follows from its R."""
