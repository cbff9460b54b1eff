"""Trains a model down to a budget."""
