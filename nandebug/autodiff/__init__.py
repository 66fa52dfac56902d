"""Derivatives of a recorded NumPy graph: a forward and a reverse sweep over one table of rules."""
