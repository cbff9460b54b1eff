"""Runs the training step of a model: on several workers, and with checkpoints that resume."""
