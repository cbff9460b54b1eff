"""Reads and writes models and checkpoints."""
