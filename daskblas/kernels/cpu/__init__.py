"""Kernels on the host, through BLAS, LAPACK and Numba."""
