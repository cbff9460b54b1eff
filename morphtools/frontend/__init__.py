"""Turns a model of any kind into a flat graph."""
