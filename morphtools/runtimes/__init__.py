"""Measures time on the runtime that a model will be run on."""
