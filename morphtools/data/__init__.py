"""Reads data in every form that `fit`, `predict` and the command take."""
