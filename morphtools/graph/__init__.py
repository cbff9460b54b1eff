"""Turns a model into one flat list of ops, whichever framework built it."""
