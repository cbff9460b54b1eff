"""Runs a TensorFlow 1 graph on the values of a checkpoint, and corrects a narrower one."""
