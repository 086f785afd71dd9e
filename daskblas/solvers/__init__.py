"""Loops that compute, test convergence and keep checkpoints."""
