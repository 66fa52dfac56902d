"""Reading a graph: which origins matter, and why they happened."""
