"""Eigenvalues and singular values of matrices that are large in both directions.

graph.py          the methods `eigh` and SVD on tiles: start here
plan.py           their tiles, band and tasks
two_stage.py      the reduction to a real tridiagonal or bidiagonal matrix, and its values and vectors
  band.py                  stage one: dense to band, with band_layout.py and band_tasks.py
  chase.py                 stage two: band to tridiagonal or bidiagonal
  conquer.py               divide and conquer on that
  vectors.py               the back-transformation of blocks of vectors
jacobi.py         method="jacobi", with its sweeps in block_jacobi.py
lanczos.py        a few eigenpairs at one end; sparse.py does the same for a sparse matrix
signs.py          the convention for signs
eigh_whole.py     a matrix that fits one task
"""
