"""One cut of a model, and its result."""
