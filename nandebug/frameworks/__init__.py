"""One adapter for each framework: the only code that hooks it."""
