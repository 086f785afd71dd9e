"""Poisson's equation, by Chebyshev-accelerated Jacobi."""
