"""Copies a model at other widths, given a mask over its channels."""
