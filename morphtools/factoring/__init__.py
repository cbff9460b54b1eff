"""Splits layers into two thin ones, in one budget with the channels."""
