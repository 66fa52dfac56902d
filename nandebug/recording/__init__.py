"""Building a graph while a program runs, whatever its framework."""
