"""Finds what each output of a model is, and measures how far it has moved."""
