"""Eigenvalues and singular values on tiles."""
