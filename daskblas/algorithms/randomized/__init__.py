"""The randomized SVD."""
