"""The QR of a tall matrix as a tree, and what follows from its R."""
